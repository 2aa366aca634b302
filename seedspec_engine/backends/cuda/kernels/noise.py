"""Sampling noise, as docs/sampling.md specifies it. It is drawn where it is used, never stored."""

import triton
import triton.language as tl

# How far `rough_gumbel` may be from `gumbel`, with room for the fp32 score that it is added to.
ROUGH_ERROR = tl.constexpr(0.02)


@triton.jit
def words(key: tl.tuple, stream: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Returns the noise words of the token ids [first, first + COUNT).

    `key` is the seed, position and choice.
    """
    seed, position, choice = key
    groups = (first // 4 + tl.arange(0, COUNT // 4)).to(tl.uint32)
    zero = tl.zeros_like(groups)
    a, b, c, d = tl.philox(
        seed,
        groups,
        zero + position.to(tl.uint32),
        zero + choice.to(tl.uint32),
        zero + tl.cast(stream, tl.uint32),
    )
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))


@triton.jit
def uniform(word: tl.tensor) -> tl.tensor:
    """Returns a word's uniform draw, which is exact in fp64 and strictly inside (0, 1)."""
    return (word.to(tl.float64) + 0.5) * 2.0**-32


@triton.jit
def gumbel(word: tl.tensor) -> tl.tensor:
    return -tl.log(-tl.log(uniform(word)))


@triton.jit
def rough_gumbel(word: tl.tensor) -> tl.tensor:
    """Returns a word's Gumbel draw, roughly.

    In fp32, since most GPUs are slow at fp64. Near 1, -ln u is 1 - u, which fp32 does hold.
    """
    rest = ((word ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    waiting = -tl.log((word.to(tl.float32) + 0.5) * 2.0**-32)
    return -tl.log(tl.where(rest < 0.002, rest, waiting))
