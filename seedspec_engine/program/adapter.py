"""A LoRA adapter, as what it adds to the results of a model's ops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor


@dataclass(frozen=True)
class LowRank:
    """One module's term: `scale * up(down(x))`, added to some outputs of a `Linear` or an `Embed`.

    It is added to the op's finished result, and never merged into the weight, which would round
    differently. Both matrices are bf16, fp16 or fp32, as their file had them.
    """

    first: int  # the first of the outputs
    down: Tensor  # [rank, inputs]. For an `Embed`, a table to look up: [rows, rank].
    up: Tensor  # [outputs, rank]
    scale: float


# By an op's index in its program. An op's terms are in order of their outputs, and share none.
Terms: TypeAlias = Mapping[int, Sequence[LowRank]]


@dataclass(frozen=True, eq=False)
class Adapter:
    body: Terms
    head: Terms

    @property
    def num_bytes(self) -> int:
        lists = [*self.body.values(), *self.head.values()]
        return sum(term.down.nbytes + term.up.nbytes for terms in lists for term in terms)
