"""Copies a network's weights to the device, into new tensors or over another network's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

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
_PARTS = ("weight", "scales", "bias")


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
            read = self._read(weight)
            placed = {name: self.place(part) for name, part in _parts_of(read).items()}
            self._matrices[weight] = replace(read, **placed)
        return self._matrices[weight]

    def stack(self, experts: Sequence[Weight]) -> DeviceMatrix:
        """Returns a layer's experts as one matrix. The host holds only one of them at a time."""
        key, stacks = tuple(experts), dict[str, Tensor]()
        if key not in self._matrices:
            for index, read in enumerate(map(self._read, experts)):
                for name, part in _parts_of(read).items():
                    if not index:
                        stacks[name] = self._room((len(experts), *part.shape), part.dtype)
                    self._device.copy(part, stacks[name][index])
            self._matrices[key] = replace(read, **stacks)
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

    def _read(self, weight: Weight) -> DeviceMatrix:
        return DeviceMatrix.of(self._network.read(weight), _HOST, self._tuning)

    def _room(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._over is None:
            room = torch.empty(shape, dtype=dtype, device=self._device.location)
        else:
            room = self._over[len(self.tensors)]
            if (room.shape, room.dtype) != (shape, dtype):  # a copy would broadcast, or round
                raise ValueError("a tensor is not like the one that it is to overwrite")
        self.tensors.append(room)
        return room


def _parts_of(matrix: DeviceMatrix) -> dict[str, Any]:
    return {name: part for name in _PARTS if (part := getattr(matrix, name)) is not None}
