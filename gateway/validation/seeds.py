"""The seed of a prompt's replies. docs/sampling.md publishes the rule."""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np


def prompt_seed(seed: int, token_ids: Sequence[int]) -> int:
    """Returns the seed that `seed_scope: "prompt"` derives. Its 53 bits survive JavaScript."""
    digest = hashlib.sha256(struct.pack("<q", seed) + np.asarray(token_ids, "<u4").tobytes())
    return int.from_bytes(digest.digest()[:8], "big") >> 11
