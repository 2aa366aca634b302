"""How each row of logits is to be sampled: one line of a table of int64."""

import struct

import triton
import triton.language as tl

from seedspec.workers.sampling import Sampling

# What a row does. The last two come with a token.
SKIP, PICK, JUDGE, SCORE = map(tl.constexpr, range(4))

# The columns: the row's own, and then its sampling's. The last three hold the bits of an fp32.
ACTION, TOKEN, POSITION, STREAM, RATED = map(tl.constexpr, range(5))
SEED, CHOICE, TOP_K, NUM_TOP, SAMPLED = map(tl.constexpr, range(5, 10))
TEMPERATURE, TOP_P, MIN_P, WIDTH = map(tl.constexpr, range(10, 14))


def columns_of(sampling: Sampling, is_score: bool) -> list[int]:
    """Returns the columns from SEED on."""
    return [
        *(sampling.seed, sampling.choice, sampling.top_k),
        -1 if sampling.logprobs is None else sampling.logprobs,
        sampling.sampled_logprobs and not is_score,
        _bits(0.0 if is_score else sampling.temperature),
        _bits(sampling.top_p),
        _bits(sampling.min_p),
    ]


def _bits(value: float) -> int:
    """Returns a value's bits as an fp32. A denormal becomes 0."""
    bits = int.from_bytes(struct.pack("<f", value), "little")
    return bits if bits & 0x7F800000 else 0


@triton.jit
def load_real(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.int32).to(tl.float32, bitcast=True)
