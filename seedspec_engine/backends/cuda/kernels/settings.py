"""How each row of logits is to be sampled: one line of a table of int64."""

import struct

import triton
import triton.language as tl

from seedspec.sampling import Sampling
from seedspec_engine.backends.interface import PickContext

# What a row does. The last two come with a token.
PICK, JUDGE, SCORE = map(tl.constexpr, range(3))

# The columns. The last three hold the bits of an fp32.
ACTION, TOKEN, SEED, CHOICE, STREAM, POSITION, TOP_K = map(tl.constexpr, range(7))
NUM_TOP, SAMPLED, RATED, TEMPERATURE, TOP_P, MIN_P, WIDTH = map(tl.constexpr, range(7, 14))


def line(
    sampling: Sampling, context: PickContext, position: int, action: tl.constexpr, token: int
) -> list[int]:
    is_score = action is SCORE
    return [
        *(action.value, token, sampling.seed, sampling.choice, context.stream, position),
        sampling.top_k,
        -1 if sampling.logprobs is None else sampling.logprobs,
        sampling.sampled_logprobs and not is_score,
        context.with_confidence and action is PICK,
        _bits(0.0 if is_score else sampling.temperature),
        _bits(sampling.top_p),
        _bits(sampling.min_p),
    ]


def _bits(value: float) -> int:
    """A denormal becomes 0."""
    bits = int.from_bytes(struct.pack("<f", value), "little")
    return bits if bits & 0x7F800000 else 0


@triton.jit
def load_real(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.int32).to(tl.float32, bitcast=True)
