"""Sampling noise as a pure function of where it is used. docs/sampling.md specifies it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from seedspec_engine.backends.reference import exact

_WORD = 0xFFFFFFFF


def philox(counter: Sequence[Tensor], key0: int, key1: int) -> list[Tensor]:
    """Returns Philox4x32-10's four words.

    Philox4x32-10, on int64 tensors of 32-bit words. Products wrap, which keeps their bits.
    """
    c0, c1, c2, c3 = counter
    for _ in range(10):
        a, b = 0xD2511F53 * c0, 0xCD9E8D57 * c2
        c0, c1 = (b >> 32 & _WORD) ^ c1 ^ key0, b & _WORD
        c2, c3 = (a >> 32 & _WORD) ^ c3 ^ key1, a & _WORD
        key0, key1 = (key0 + 0x9E3779B9) & _WORD, (key1 + 0xBB67AE85) & _WORD
    return [c0, c1, c2, c3]


def uniform(words: Tensor) -> Tensor:
    """Returns each word's uniform draw, which is exact in fp64 and strictly inside (0, 1)."""
    return (words.double() + 0.5) * 2.0**-32


def gumbel(words: Tensor) -> Tensor:
    return -exact.log(-exact.log(uniform(words)))


def words(seed: int, choice: int, stream: int, position: int, vocab_size: int) -> Tensor:
    """Returns the noise word of each token id, as [vocab_size]."""
    groups = torch.arange((vocab_size + 3) // 4)
    counter = [groups, *(torch.full_like(groups, word) for word in (position, choice, stream))]
    blocks = philox(counter, seed & _WORD, seed >> 32 & _WORD)
    return torch.stack(blocks, dim=1).flatten()[:vocab_size]
