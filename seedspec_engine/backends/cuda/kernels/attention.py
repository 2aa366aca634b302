"""Paged attention over a ragged batch.

A program takes one tile of a sequence's rows, with all the query heads of one KV head. It walks
the keys in blocks that start at fixed positions, whichever pages they are in. A block that a row
can't see leaves that row's sums as they were, so it doesn't matter which rows share a tile.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from seedspec_engine.backends.cuda.batch import Batch
from seedspec_engine.backends.cuda.kernels import UNFUSED
from seedspec_engine.backends.cuda.kernels.kv import KvPages


def tile_rows(group: int, dtype: torch.dtype) -> int:
    """For `group` query heads to each KV head."""
    return max(_block(dtype) // group, 1)


def attend(batch: Batch, queries: Tensor, pages: KvPages, window: int | None) -> Tensor:
    """[rows, heads, head_dim], as the queries are. Rows that are in no tile are left unwritten."""
    (rows, heads, dim), (_, page_size, kv_heads, _) = queries.shape, pages.keys.shape
    group, block = heads // kv_heads, _block(queries.dtype)
    out = torch.empty_like(queries)
    _attend[rows, kv_heads](
        *(queries, *pages, out, batch.tile_starts, batch.tile_rows, batch.tile_ends),
        *(batch.tile_tables, batch.pages, page_size, kv_heads, group, dim),
        *(window or 0, math.log2(math.e) / math.sqrt(dim)),
        *(max(block, triton.next_power_of_2(group)), block, max(triton.next_power_of_2(dim), 16)),
        num_stages=3,
        **UNFUSED,
    )
    return out


def _block(dtype: torch.dtype) -> int:
    """The queries in a tile, and the keys in a block."""
    return 32 if dtype == torch.float32 else 64


@triton.jit
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    tile_starts: tl.tensor,
    tile_rows: tl.tensor,
    tile_ends: tl.tensor,
    tile_tables: tl.tensor,
    pages: tl.tensor,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,  # 0 is none
    LOG2_SCALE: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> None:
    tile, kv_head = tl.program_id(0), tl.program_id(1)
    num_rows = tl.load(tile_rows + tile)
    if num_rows == 0:
        return
    end, block_table = tl.load(tile_ends + tile), pages + tl.load(tile_tables + tile)
    rows, heads = tl.arange(0, QUERY_BLOCK) // GROUP, tl.arange(0, QUERY_BLOCK) % GROUP
    positions = (end - num_rows + rows)[:, None]
    columns = tl.arange(0, DIM_BLOCK)[None, :]
    query_heads = ((tl.load(tile_starts + tile) + rows) * KV_HEADS + kv_head) * GROUP + heads
    query_at, is_query = query_heads[:, None] * DIM + columns, (positions < end) & (columns < DIM)
    query = tl.load(queries + query_at, is_query, other=0.0)

    peak = tl.full([QUERY_BLOCK], -1e30, tl.float32)  # finite, for a row that has seen nothing yet
    total = tl.zeros([QUERY_BLOCK], tl.float32)
    mixed = tl.zeros([QUERY_BLOCK, DIM_BLOCK], tl.float32)
    begin = 0
    if WINDOW > 0:
        begin = tl.maximum(end - num_rows + 1 - WINDOW, 0) // KEY_BLOCK * KEY_BLOCK
    for first in range(begin, end, KEY_BLOCK):
        tokens = first + tl.arange(0, KEY_BLOCK)
        page = tl.load(block_table + tokens // PAGE, tokens < end, other=0).to(tl.int64)
        at = (((page * PAGE + tokens % PAGE) * KV_HEADS + kv_head) * DIM)[:, None]
        is_stored = (tokens < end)[:, None] & (columns < DIM)
        key = tl.load(keys + at + columns, is_stored, other=0.0)
        value = tl.load(values + at + columns, is_stored, other=0.0)

        is_seen = tokens[None, :] <= positions
        if WINDOW > 0:
            is_seen &= tokens[None, :] > positions - WINDOW
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * LOG2_SCALE
        scores = tl.where(is_seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        mixed *= decay[:, None]
        mixed = tl.dot(weights.to(value.dtype), value, mixed, input_precision="ieee")
        peak = new_peak
    tl.store(out + query_at, mixed / total[:, None], is_query)
