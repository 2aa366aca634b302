"""Copies a network's weights to the device, into new tensors or over another network's."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from seedspec_engine.backends.cuda.device import Device
from seedspec_engine.backends.cuda.kernels.kv import Turning
from seedspec_engine.backends.cuda.kernels.matmul import DeviceMatrix
from seedspec_engine.backends.cuda.tuning import Tuning
from seedspec_engine.models.network import Network
from seedspec_engine.program.rope import Rope
from seedspec_engine.program.weights import Weight

_HOST = torch.device("cpu")


class Uploader:
    """Copies one network's weights to the device, each once.

    Programs of one shape ask for their weights in the same order. So given the `tensors` of
    another's uploader, it overwrites those, and allocates nothing.
    """

    def __init__(
        self, network: Network, device: Device, tuning: Tuning, over: Sequence[Tensor] | None = None
    ) -> None:
        self.tensors: list[Tensor] = []
        self._network, self._device, self._tuning, self._over = network, device, tuning, over
        self._matrices: dict[Weight | tuple[Weight, ...], DeviceMatrix] = {}
        self._turnings: dict[Rope, Turning] = {}

    def matrix(self, weight: Weight) -> DeviceMatrix:
        if weight not in self._matrices:
            placed = {name: self.place(part) for name, part in self._read(weight).items()}
            self._matrices[weight] = self._matrix_of(placed)
        return self._matrices[weight]

    def stack(self, experts: Sequence[Weight]) -> DeviceMatrix:
        """Returns a layer's experts as one matrix. The host holds only one of them at a time."""
        key, stacks = tuple(experts), dict[str, Tensor]()
        if key not in self._matrices:
            for index, parts in enumerate(map(self._read, experts)):
                for name, part in parts.items():
                    if not index:
                        stacks[name] = self._room((len(experts), *part.shape), part.dtype)
                    self._device.copy(part, stacks[name][index])
            self._matrices[key] = self._matrix_of(stacks)
        return self._matrices[key]

    def turning(self, rope: Rope) -> Turning:
        if rope not in self._turnings:
            turns, magnitude = Turning.of(rope, _HOST)
            self._turnings[rope] = Turning(self.place(turns), magnitude)
        return self._turnings[rope]

    def place(self, values: Tensor) -> Tensor:
        placed = self._room(values.shape, values.dtype)
        self._device.copy(values, placed)
        return placed

    def _read(self, weight: Weight) -> dict[str, Tensor]:
        """Returns the tensors that a matrix has, on the host, laid out for the kernels."""
        matrix = DeviceMatrix.of(self._network.read(weight), _HOST, self._tuning)
        parts = {"weight": matrix.weight, "scales": matrix.scales, "bias": matrix.bias}
        return {name: part for name, part in parts.items() if part is not None}

    def _matrix_of(self, parts: Mapping[str, Tensor]) -> DeviceMatrix:
        return DeviceMatrix(parts["weight"], parts.get("scales"), parts.get("bias"), self._tuning)

    def _room(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._over is None:
            room = torch.empty(shape, dtype=dtype, device=self._device.location)
        else:
            room = self._over[len(self.tensors)]
            if (room.shape, room.dtype) != (shape, dtype):  # a copy would broadcast, or round
                raise ValueError("a tensor is not like the one that it is to overwrite")
        self.tensors.append(room)
        return room
