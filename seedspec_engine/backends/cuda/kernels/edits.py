"""Bias and penalties. Each row of logits has a line in a table of int32, which points into a list.

Every operation is correctly rounded, so an edited logit is the one that the CPU would make of it.
"""

import triton
import triton.language as tl
from torch import Tensor

from seedspec_engine.backends.cuda.kernels import UNFUSED
from seedspec_engine.backends.cuda.kernels.settings import load_real

# The columns. A line of zeros changes nothing.
BIASES, NUM_BIASES = map(tl.constexpr, range(2))  # in the list: their tokens, then their amounts
REPETITION, FREQUENCY, PRESENCE = map(tl.constexpr, range(2, 5))  # the bits of an fp32
COUNTS = tl.constexpr(5)  # 1 + its row of counts, if it has penalties
RECENT, NUM_RECENT = map(tl.constexpr, range(6, 8))  # in the list: the tokens after the counted
NUM_PROMPTED, WIDTH = map(tl.constexpr, range(8, 10))  # how many of those are the prompt's

_BLOCK = 4096


def add_biases(raw: Tensor, edited: Tensor, table: Tensor, lists: Tensor) -> None:
    """Writes the biased logits of `raw` to `edited`, and leaves the others there as they are."""
    _add_biases[len(raw),](raw, edited, table, lists, raw.shape[1], 128, **UNFUSED)


def penalize(
    logits: Tensor, table: Tensor, lists: Tensor, replied: Tensor, prompted: Tensor
) -> None:
    """Applies penalties to logits in place.

    `replied` and `prompted` are [rows of counts, vocab].
    """
    vocab_size = replied.shape[1]
    _penalize[len(logits), triton.cdiv(vocab_size, _BLOCK)](
        *(logits, table, lists, replied, prompted, logits.shape[1], vocab_size, _BLOCK),
        num_warps=8,
        **UNFUSED,
    )


@triton.jit
def _add_biases(
    raw: tl.tensor,
    edited: tl.tensor,
    table: tl.tensor,
    lists: tl.tensor,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    biases, count = tl.load(table + row * WIDTH + BIASES), tl.load(table + row * WIDTH + NUM_BIASES)
    for first in range(0, count, BLOCK):
        own = first + tl.arange(0, BLOCK)
        at = row * STRIDE + tl.load(lists + biases + own, own < count, other=0)
        bits = tl.load(lists + biases + count + own, own < count, other=0)
        tl.store(edited + at, tl.load(raw + at) + bits.to(tl.float32, bitcast=True), own < count)


@triton.jit
def _penalize(
    logits: tl.tensor,
    table: tl.tensor,
    lists: tl.tensor,
    replied: tl.tensor,
    prompted: tl.tensor,
    STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, ids = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    line = table + row * WIDTH
    counted = tl.load(line + COUNTS) - 1
    if counted < 0:
        return
    counts = tl.load(replied + counted * VOCAB + ids, ids < VOCAB, other=0)
    is_seen = (tl.load(prompted + counted * VOCAB + ids, ids < VOCAB, other=0) != 0) | (counts > 0)
    recent, num_prompted = lists + tl.load(line + RECENT), tl.load(line + NUM_PROMPTED)
    for index in range(tl.load(line + NUM_RECENT)):
        is_it = ids == tl.load(recent + index)
        is_seen |= is_it
        counts += (is_it & (num_prompted <= index)).to(tl.int32)

    x = tl.load(logits + row * STRIDE + ids, is_seen, other=0.0)
    repetition = tl.broadcast_to(load_real(line + REPETITION), x.shape)
    x = tl.where(x > 0.0, tl.div_rn(x, repetition), x * repetition)
    x -= counts.to(tl.float32) * load_real(line + FREQUENCY)
    x -= tl.where(counts > 0, load_real(line + PRESENCE), 0.0)
    tl.store(logits + row * STRIDE + ids, x, is_seen)
