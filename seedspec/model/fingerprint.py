"""The fingerprint: a name for all that a reply depends on besides its request."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

# Keys that record how a config file was saved, and say nothing about the model.
_BOOKKEEPING = {"transformers_version", "_name_or_path", "_from_model_config", "_commit_hash"}


def digest(value: object) -> str:
    """Returns 128 bits of the SHA-256 of a JSON value, whatever its key order and spacing."""
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()[:32]


def config_digest(config: Mapping[str, Any]) -> str:
    return digest({key: value for key, value in config.items() if key not in _BOOKKEEPING})


def fingerprint(parts: Mapping[str, str]) -> str:
    return "fp_" + digest(dict(parts))[:20]


def differing_parts(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    return sorted(name for name in {*one, *other} if one.get(name) != other.get(name))
