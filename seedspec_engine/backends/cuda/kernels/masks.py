"""Masks for `min_tokens` and grammars."""

import triton
import triton.language as tl
from torch import Tensor

from seedspec_engine.backends.cuda.kernels import UNFUSED

_BLOCK = 4096


def apply_masks(logits: Tensor, rows: Tensor, masks: Tensor, vocab_size: int) -> None:
    """Masks logits in place. `masks` has one line of bits, as int32, for each of `rows`."""
    _apply_masks[len(rows), triton.cdiv(vocab_size, _BLOCK)](
        logits, rows, masks, logits.shape[1], vocab_size, _BLOCK, **UNFUSED
    )


@triton.jit
def _apply_masks(
    logits: tl.tensor,
    rows: tl.tensor,
    masks: tl.tensor,
    STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, ids = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(masks + index * ((VOCAB + 31) // 32) + ids // 32, ids < VOCAB, other=-1)
    is_masked = ((words >> (ids % 32)) & 1) == 0
    tl.store(logits + tl.load(rows + index) * STRIDE + ids, float("-inf"), is_masked)
