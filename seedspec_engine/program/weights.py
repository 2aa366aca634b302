"""The weights that ops name. Each is read when a backend asks for it, so building a program reads
nothing, and a backend that repacks weights holds only one of them twice.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

INT8_GROUP = 64  # inputs whose weights share a scale; the native kernels' kGroup

# Reads a vector, in fp32.
Vector: TypeAlias = Callable[[], Tensor]


@dataclass(frozen=True)
class Matrix:
    """The values of a linear layer or an embedding."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None  # [outputs], fp32
    scales: Tensor | None = None  # [outputs, groups], bf16: what an int8 weight counts in

    def rows(self, outputs: slice | Tensor) -> Tensor:
        """Returns some outputs' weights in fp32, which holds them exactly."""
        weight = self.weight[outputs].float()
        if self.scales is None:
            return weight
        return weight * self.scales[outputs].repeat_interleave(INT8_GROUP, 1)[:, : weight.shape[1]]


class Module(NamedTuple):
    """A layer as transformers and PEFT name it, and how many of a weight's outputs are its own."""

    name: str
    outputs: int


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix that has yet to be read. Ops that name the same one share its memory."""

    outputs: int
    inputs: int
    read: Callable[[], Matrix]
    is_quantizable: bool = True
    modules: tuple[Module, ...] = ()  # in order of their outputs. Without any, it takes no adapter.

    @staticmethod
    def stack(*parts: "Weight") -> "Weight":
        """Returns one weight whose outputs are those of the parts, end to end."""

        def read() -> Matrix:
            matrices = [part.read() for part in parts]
            biases = [matrix.bias for matrix in matrices if matrix.bias is not None]
            weight = torch.cat([matrix.weight for matrix in matrices])
            return Matrix(weight, torch.cat(biases) if biases else None)

        modules = [it for part in parts for it in part.modules or [Module("", part.outputs)]]
        outputs = sum(part.outputs for part in parts)
        return Weight(outputs, parts[0].inputs, read, modules=tuple(modules))
