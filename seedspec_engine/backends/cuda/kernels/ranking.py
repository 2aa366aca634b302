"""Passes over one row of logits, a block at a time, that rank and weigh its tokens.

A *rank* is an int64 that orders tokens totally: the higher logit is greater, and of equals the
lower id. So a set of best tokens is one number, its *floor*, and nothing has to be sorted.
"""

import triton
import triton.language as tl

ID_BITS = tl.constexpr(24)
ID_MASK = tl.constexpr((1 << 24) - 1)
FINITE_FLOOR = tl.constexpr(-0x7F800000 << 24)  # lets through all but -infinity
NO_RANK = tl.constexpr(-1 << 60)


@triton.jit
def rank_of(logits: tl.tensor, ids: tl.tensor) -> tl.tensor:
    bits = tl.where(logits == 0.0, 0.0, logits).to(tl.int32, bitcast=True)  # -0 equals 0
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return (ordered.to(tl.int64) << ID_BITS) + (ids ^ ID_MASK)


@triton.jit
def token_of(rank: tl.tensor) -> tl.tensor:
    return ((rank & ID_MASK) ^ ID_MASK).to(tl.int32)


@triton.jit
def load_block(
    row: tl.tensor, first: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Ids, logits and ranks."""
    ids = first + tl.arange(0, BLOCK)
    logits = tl.load(row + ids, ids < VOCAB, other=float("-inf"))
    return ids, logits, rank_of(logits, ids)


@triton.jit
def find_best(row: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns the best rank and its logit, which is not finite if the row holds a NaN."""
    best = tl.full([BLOCK], NO_RANK, tl.int64)
    for first in range(0, VOCAB, BLOCK):
        ids, logits, _ = load_block(row, first, VOCAB, BLOCK)
        best = tl.maximum(best, rank_of(tl.where(logits < float("inf"), logits, float("inf")), ids))
    rank = tl.max(best)
    return rank, tl.load(row + token_of(rank))


@triton.jit
def weigh(logits: tl.tensor, scaling: tl.tuple) -> tl.tensor:
    """Probabilities over the likeliest token's. `scaling` is its logit, and the temperature."""
    peak, temperature = scaling
    return tl.exp((logits - peak) / temperature)


@triton.jit
def total_weight(
    row: tl.tensor,
    floor: tl.tensor,
    scaling: tl.tuple,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Sums the weights of the ranks from `floor` up, in fp64."""
    totals = tl.zeros([BLOCK], tl.float32)
    for first in range(0, VOCAB, BLOCK):
        _, logits, ranks = load_block(row, first, VOCAB, BLOCK)
        totals += tl.where(ranks >= floor, weigh(logits, scaling), 0.0)
    return tl.sum(totals.to(tl.float64))


@triton.jit
def _split(
    row: tl.tensor,
    pivot: tl.tensor,
    scaling: tl.tuple,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns the count or the mass of the ranks from `pivot` up, and the ranks on either side of
    it.

    Masses are integers, so their sum is exact.
    """
    amounts = tl.zeros([BLOCK], tl.int64)
    above, below = tl.full([BLOCK], -NO_RANK, tl.int64), tl.full([BLOCK], NO_RANK, tl.int64)
    for first in range(0, VOCAB, BLOCK):
        _, logits, ranks = load_block(row, first, VOCAB, BLOCK)
        is_above = ranks >= pivot
        if BY_MASS:
            amounts += tl.where(is_above, weigh(logits, scaling) * 2.0**40, 0.0).to(tl.int64)
        else:
            amounts += is_above.to(tl.int64)
        above = tl.where(is_above, tl.minimum(above, ranks), above)
        below = tl.where(is_above, below, tl.maximum(below, ranks))
    return tl.sum(amounts).to(tl.float64), tl.min(above), tl.max(below)


@triton.jit
def raise_floor(
    row: tl.tensor,
    floor: tl.tensor,
    best: tl.tensor,
    scaling: tl.tuple,
    wanted: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Raises the floor to the fewest tokens that make up `wanted`: a count, or a share of the mass
    above `floor`.

    It bisects, and moves each bound to a rank that exists, so ties cost no more passes.
    """
    needed = wanted.to(tl.float64)
    if BY_MASS:
        mass, _, _ = _split(row, floor, scaling, BY_MASS, VOCAB, BLOCK)
        needed *= mass
    while floor < best:
        pivot = best - (best - floor) // 2
        amount, above, below = _split(row, pivot, scaling, BY_MASS, VOCAB, BLOCK)
        floor = tl.where(amount >= needed, above, floor)
        best = tl.where(amount >= needed, best, below)
    return floor


@triton.jit
def floor_of_weight(
    row: tl.tensor,
    scaling: tl.tuple,
    least: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    floors = tl.full([BLOCK], -NO_RANK, tl.int64)
    for first in range(0, VOCAB, BLOCK):
        _, logits, ranks = load_block(row, first, VOCAB, BLOCK)
        floors = tl.where(weigh(logits, scaling) >= least, tl.minimum(floors, ranks), floors)
    return tl.min(floors)
