"""Routing for a mixture of experts, and the sum of their outputs.

A *choice* is one row's use of one expert. Row r's are numbered from r * top_k, best first.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from seedspec_engine.backends.cuda.kernels import UNFUSED
from seedspec_engine.backends.cuda.kernels.matmul import Groups

_BLOCK = 1024


class Routes(NamedTuple):
    weights: Tensor  # [rows, top_k]
    groups: Groups


def route(scores: Tensor, top_k: int, renormalize: bool, slots: Tensor | None) -> Routes:
    """Chooses each row's experts, and lists each expert's choices. A row whose slot is negative is
    padding, and chooses none.
    """
    rows, count = scores.shape
    experts = scores.new_empty(rows, top_k, dtype=torch.int32)
    weights = torch.empty_like(experts, dtype=torch.float32)
    _route[rows,](
        *(
            scores.float().contiguous(),
            slots,
            experts,
            weights,
            count,
            triton.next_power_of_2(count),
        ),
        *(top_k, triton.next_power_of_2(top_k), renormalize),
        num_warps=1,
        **UNFUSED,
    )
    groups = Groups(experts.new_empty(count, rows), experts.new_empty(count), top_k)
    _group[count,](experts, groups.choices, groups.sizes, rows, top_k, _BLOCK, **UNFUSED)
    return Routes(weights, groups)


def combine(outputs: Tensor, weights: Tensor) -> Tensor:
    """Returns each row's weighted sum of its choices' outputs, in fp32."""
    (rows, top_k), width = weights.shape, outputs.shape[1]
    out = outputs.new_empty(rows, width)
    grid = rows, triton.cdiv(width, _BLOCK)
    _combine[grid](outputs, weights, out, width, _BLOCK, top_k, **UNFUSED)
    return out


@triton.jit
def _route(
    scores: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    row, ids, ranks = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, RANK_BLOCK)
    own = tl.load(scores + row * COUNT + ids, ids < COUNT, other=float("-inf"))
    odds = tl.exp(own - tl.max(own))  # a NaN stays in these, and so in the row's output
    own = tl.where(own == own, own, float("-inf"))
    is_left = ids < COUNT
    chosen, chosen_odds = tl.zeros([RANK_BLOCK], tl.int32), tl.zeros([RANK_BLOCK], tl.float32)
    for rank in range(TOP_K):
        highest = tl.max(tl.where(is_left, own, float("-inf")))
        best = tl.min(tl.where(is_left & (own == highest), ids, BLOCK))
        chosen = tl.where(ranks == rank, best, chosen)
        chosen_odds = tl.where(ranks == rank, tl.sum(tl.where(ids == best, odds, 0.0)), chosen_odds)
        is_left &= ids != best
    total = tl.sum(chosen_odds) if RENORMALIZE else tl.sum(odds)
    if slots is not None:
        chosen = tl.where(tl.load(slots + row) < 0, -1, chosen)
    tl.store(experts + row * TOP_K + ranks, chosen, ranks < TOP_K)
    tl.store(weights + row * TOP_K + ranks, chosen_odds / total, ranks < TOP_K)


@triton.jit(do_not_specialize=["num_rows"])
def _group(
    experts: tl.tensor,
    choices: tl.tensor,
    sizes: tl.tensor,
    num_rows: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lists one expert's choices. No row takes an expert twice, so there is room for them."""
    expert, size = tl.program_id(0), 0
    for first in range(0, num_rows * TOP_K, BLOCK):
        numbers = first + tl.arange(0, BLOCK)
        is_own = tl.load(experts + numbers, numbers < num_rows * TOP_K, other=-1) == expert
        places = size + tl.cumsum(is_own.to(tl.int32)) - 1
        tl.store(choices + expert * num_rows + places, numbers, is_own)
        size += tl.sum(is_own.to(tl.int32))
    tl.store(sizes + expert, size)


@triton.jit
def _combine(
    outputs: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(TOP_K):
        choice = row * TOP_K + rank
        own = tl.load(outputs + choice * WIDTH + columns, columns < WIDTH)
        total += tl.load(weights + choice) * own
    tl.store(out + row * WIDTH + columns, total, columns < WIDTH)
