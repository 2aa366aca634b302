"""From a layer's projections to its queries and its pages: norms of heads, rope, and the writes."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from seedspec_engine.backends.cuda.batch import Batch
from seedspec_engine.backends.cuda.kernels import UNFUSED
from seedspec_engine.models.description import Architecture

_FORK_TOKENS = 16  # copied at once


class KvPages(NamedTuple):
    """One layer's. Each is [pages, page_size, kv heads, head_dim].

    Attention multiplies the values of tokens that a query can't see by 0, so every value here is
    finite. A token that overflowed has NaN keys in their place, which reach only those who see it.
    """

    keys: Tensor
    values: Tensor


def rotate_and_store(
    qkv: Tensor,
    head_norms: Tensor | None,
    turns: Tensor | None,
    batch: Batch,
    pages: KvPages,
    shape: Architecture,
) -> Tensor:
    """Returns the queries, [rows, heads, head_dim]. `head_norms` is [queries' and keys', head_dim],
    and `turns` is rope's, for each token, in fp64.
    """
    rows, page_size = len(qkv), pages.keys.shape[1]
    queries = pages.keys.new_empty(rows, shape.num_heads, shape.head_dim)
    _rotate_and_store[rows,](
        *(qkv, head_norms, turns, batch.positions, batch.slots, queries, *pages),
        *(shape.num_heads, triton.next_power_of_2(shape.num_heads)),
        *(shape.num_kv_heads, triton.next_power_of_2(shape.num_kv_heads)),
        *(shape.head_dim, triton.next_power_of_2(triton.cdiv(shape.head_dim, 2))),
        *(shape.norm_eps, torch.finfo(queries.dtype).max),
        num_warps=8,
        **UNFUSED,
    )
    _copy_forked[rows, shape.num_kv_heads](
        *(batch.forked_pages, batch.slots, *pages),
        *(page_size, shape.num_kv_heads, shape.head_dim),
        *(triton.next_power_of_2(shape.head_dim), _FORK_TOKENS),
        **UNFUSED,
    )
    return queries


@triton.jit
def _halves(
    HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, DIM: tl.constexpr, HALF_BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Where each head's first and second halves lie, and which of those places exist."""
    heads, columns = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    first, is_head = heads * DIM + columns, heads < HEADS
    in_first, in_second = is_head & (columns < (DIM + 1) // 2), is_head & (columns < DIM // 2)
    return first, first + (DIM + 1) // 2, in_first, in_second


@triton.jit
def _transformed(
    a: tl.tensor,
    b: tl.tensor,
    head_norms: tl.tensor,
    turns: tl.tensor,
    position: tl.tensor,
    WHICH_NORM: tl.constexpr,
    DIM: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    EPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The halves of some heads, after the norm and rope. Both need an even DIM."""
    columns = tl.arange(0, HALF_BLOCK)[None, :]
    inside = columns < DIM // 2
    if head_norms is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, axis=1) / DIM + EPS)[:, None]
        weights = head_norms + WHICH_NORM * DIM + columns
        a = a * scale * tl.load(weights, inside, other=0.0)
        b = b * scale * tl.load(weights + DIM // 2, inside, other=0.0)
    if turns is not None:
        turned = position.to(tl.float64) * tl.load(turns + columns, inside, other=0.0)
        angle = (turned - tl.floor(turned + 0.5)).to(tl.float32) * 6.283185307179586
        cos, sin = tl.cos(angle), tl.sin(angle)
        a, b = a * cos - b * sin, b * cos + a * sin
    return a, b


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    head_norms: tl.tensor,
    turns: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KV_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    EPS: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    position, slot = tl.load(positions + row), tl.load(slots + row).to(tl.int64)
    if slot < 0:
        return
    qkv += row * (HEADS + 2 * KV_HEADS) * DIM

    first, second, in_first, in_second = _halves(HEADS, HEAD_BLOCK, DIM, HALF_BLOCK)
    a, b = tl.load(qkv + first, in_first, other=0.0), tl.load(qkv + second, in_second, other=0.0)
    a, b = _transformed(a, b, head_norms, turns, position, 0, DIM, HALF_BLOCK, EPS)
    tl.store(queries + row * HEADS * DIM + first, a, in_first)
    tl.store(queries + row * HEADS * DIM + second, b, in_second)

    first, second, in_first, in_second = _halves(KV_HEADS, KV_BLOCK, DIM, HALF_BLOCK)
    qkv += (HEADS + KV_HEADS) * DIM
    a, b = tl.load(qkv + first, in_first, other=0.0), tl.load(qkv + second, in_second, other=0.0)
    fits = (tl.abs(a) <= LARGEST) & (tl.abs(b) <= LARGEST)
    tl.store(values + slot * KV_HEADS * DIM + first, tl.where(fits, a, 0.0), in_first)
    tl.store(values + slot * KV_HEADS * DIM + second, tl.where(fits, b, 0.0), in_second)

    qkv -= KV_HEADS * DIM
    a, b = tl.load(qkv + first, in_first, other=0.0), tl.load(qkv + second, in_second, other=0.0)
    a, b = _transformed(a, b, head_norms, turns, position, 1, DIM, HALF_BLOCK, EPS)
    tl.store(keys + slot * KV_HEADS * DIM + first, tl.where(fits, a, float("nan")), in_first)
    tl.store(keys + slot * KV_HEADS * DIM + second, b, in_second)


@triton.jit
def _copy_forked(
    forked_pages: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Fills a branch's own page with the tokens before it, from the page that it forks."""
    source = tl.load(forked_pages + tl.program_id(0)).to(tl.int64)
    if source < 0:
        return
    slot, columns = tl.load(slots + tl.program_id(0)), tl.arange(0, DIM_BLOCK)[None, :]
    read = source * PAGE * KV_HEADS * DIM
    write = (slot // PAGE).to(tl.int64) * PAGE * KV_HEADS * DIM
    for first in range(0, slot % PAGE, TOKENS):
        tokens = first + tl.arange(0, TOKENS)[:, None]
        at = (tokens * KV_HEADS + tl.program_id(1)) * DIM + columns
        inside = (tokens < slot % PAGE) & (columns < DIM)
        tl.store(keys + write + at, tl.load(keys + read + at, inside), inside)
        tl.store(values + write + at, tl.load(values + read + at, inside), inside)
