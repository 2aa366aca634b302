"""The tokens that a pick could have been, as bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from seedspec_engine.backends.cuda.kernels import UNFUSED, ranking

_BLOCK = 4096


def mark_supports(logits: Tensor, floors: Tensor, rows: Tensor, vocab_size: int) -> Tensor:
    """Returns a line of bytes for each of `rows`, from the edited logits and the picks' floors.

    Bit t % 8 of byte t // 8 is set if token t was left. A line has a fixed size, so the host need
    not wait to learn how many tokens there are.
    """
    marks = logits.new_empty(len(rows), triton.cdiv(vocab_size, 8), dtype=torch.uint8)
    _mark_supports[len(rows), triton.cdiv(vocab_size, _BLOCK)](
        logits, floors, rows, marks, logits.shape[1], vocab_size, _BLOCK, **UNFUSED
    )
    return marks


@triton.jit
def _mark_supports(
    logits: tl.tensor,
    floors: tl.tensor,
    rows: tl.tensor,
    marks: tl.tensor,
    STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, first = tl.program_id(0), tl.program_id(1) * BLOCK
    row = tl.load(rows + index)
    ids, _, ranks = ranking.load_block(logits + row * STRIDE, first, VOCAB, BLOCK)
    bits = (ranks >= tl.load(floors + row)).to(tl.int32) << (ids % 8)
    octets = tl.sum(tl.reshape(bits, [BLOCK // 8, 8]), axis=1)
    places = first // 8 + tl.arange(0, BLOCK // 8)
    tl.store(marks + index * ((VOCAB + 7) // 8) + places, octets.to(tl.uint8), places * 8 < VOCAB)
