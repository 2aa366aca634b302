"""What a model and a speculator have in common: programs over a checkpoint's weights."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import torch

from seedspec_engine.checkpoint import Checkpoint
from seedspec_engine.program.int8 import quantize, quantized_bytes
from seedspec_engine.program.program import Program
from seedspec_engine.program.weights import Matrix, Weight


class Network(ABC):
    checkpoint: Checkpoint
    int8: bool

    @abstractmethod
    def programs(self) -> Iterable[Program]: ...

    @property
    def dtype(self) -> torch.dtype:
        """The type of its matrices, but for those that are never quantised."""
        return torch.int8 if self.int8 else self.checkpoint.dtype

    @property
    def num_bytes(self) -> int:
        """The memory that its matrices take."""
        return self.bytes_of({weight for program in self.programs() for weight in program.weights})

    def bytes_of(self, weights: Iterable[Weight]) -> int:
        return sum(
            quantized_bytes(weight.outputs * weight.inputs)
            if self.int8 and weight.is_quantizable
            else weight.outputs * weight.inputs * self.checkpoint.dtype.itemsize
            for weight in weights
        )

    def read(self, weight: Weight) -> Matrix:
        """Returns a weight's values, in the format in which it is served."""
        return quantize(weight.read()) if self.int8 and weight.is_quantizable else weight.read()
