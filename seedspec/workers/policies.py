"""Bases, adapters and the record of the current ones. worker.proto documents each field."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from seedspec.errors import one_line
from seedspec.model.fingerprint import digest
from seedspec.v1 import worker_pb2

MAX_ADAPTERS = 256  # with names, at once
MAX_LORA_RANK = 512
MAX_NAME_LENGTH = 256  # of an adapter, or of a weight_version
HOLD_SECONDS = 10.0  # for which a verifier keeps what a silent gateway held

ADAPTER_PART = "adapter"  # of the fingerprint
# The verifier's parts of the fingerprint that an update may change.
CHECKPOINT_PARTS = ("weights", "config", "dtype")


class PolicyId(NamedTuple):
    """The digests of a base, and of at most one adapter."""

    base: str = ""
    adapter: str = ""


STARTING_POLICY = PolicyId()


@dataclass(frozen=True)
class Source:
    digest: str = ""
    path: str = ""
    fingerprint_parts: Mapping[str, str] = field(default_factory=dict)
    files_digest: str = ""

    @staticmethod
    def of_base(parts: Mapping[str, str], path: str = "", files_digest: str = "") -> "Source":
        return Source(digest([dict(parts), files_digest]), path, parts, files_digest)

    def encode(self) -> worker_pb2.Source:
        return worker_pb2.Source(**vars(self))

    @staticmethod
    def decode(source: worker_pb2.Source) -> "Source":
        parts = dict(source.fingerprint_parts)
        return Source(source.digest, source.path, parts, source.files_digest)


@dataclass(frozen=True)
class Policies:
    base: Source
    adapters: Mapping[str, Source] = field(default_factory=dict)
    version: int = 0
    weight_version: str = ""
    draft: Source | None = None
    draft_version: int = 0

    @property
    def digests(self) -> set[str]:
        """Those of the base and the adapters."""
        return {self.base.digest, *(source.digest for source in self.adapters.values())}

    def encode(self) -> worker_pb2.Policies:
        return worker_pb2.Policies(
            version=self.version,
            base=self.base.encode(),
            adapters={name: source.encode() for name, source in self.adapters.items()},
            weight_version=self.weight_version,
            draft=self.draft.encode() if self.draft else None,
            draft_version=self.draft_version,
        )

    @staticmethod
    def decode(policies: worker_pb2.Policies) -> "Policies":
        return Policies(
            Source.decode(policies.base),
            {name: Source.decode(policies.adapters[name]) for name in sorted(policies.adapters)},
            policies.version,
            policies.weight_version,
            Source.decode(policies.draft) if policies.HasField("draft") else None,
            policies.draft_version,
        )


def problem_with_name(name: str) -> str | None:
    """Returns why an adapter or a weight_version can't have that name, if it can't."""
    if 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable():
        return None
    return f"must be 1 to {MAX_NAME_LENGTH} printable characters, not {one_line(name, 40)!r}"
