"""Any model, with its matrices rounded to int8.

Each output's weights share one scale. Activations are not quantised, so no row's arithmetic depends
on another's. Only correctly rounded, elementwise operations are used here, so every machine arrives
at the same integers.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from seedspec_engine.models.description import Architecture, Layer, Linear, Model, Norm

_BLOCK_ELEMENTS = 1 << 18  # widened to fp32 at once; it has no effect on the result


def quantize(linear: Linear) -> Linear:
    weight = linear.weight
    integers, scales = torch.empty_like(weight, dtype=torch.int8), torch.empty(len(weight))
    step = max(1, _BLOCK_ELEMENTS // weight.shape[1])
    for first in range(0, len(weight), step):
        rows = slice(first, first + step)
        block = weight[rows].to(torch.float32, copy=True)
        peaks = block.abs().amax(1, keepdim=True).clamp(min=2.0**-100)
        scale = peaks / torch.full_like(peaks, 127)
        integers[rows], scales[rows] = block.div_(scale).round_(), scale[:, 0]
    return Linear(integers, linear.bias, scales)


class Int8Model(Model):
    def __init__(self, exact: Model) -> None:
        super().__init__(exact.architecture, exact.checkpoint, exact.vocab_size)
        self._exact = exact

    @staticmethod
    def describe(config: Mapping[str, Any]) -> Architecture:
        raise TypeError("an int8 model is made from another model, not from a config")

    @property
    def dtype(self) -> torch.dtype:
        return torch.int8

    def embedding(self) -> Linear:
        return quantize(self._exact.embedding())

    def positions(self) -> Linear | None:
        positions = self._exact.positions()
        return positions and quantize(positions)

    def layer(self, index: int) -> Layer:
        layer = self._exact.layer(index)
        return replace(
            layer,
            qkv=quantize(layer.qkv),
            attention_out=quantize(layer.attention_out),
            mlp_in=quantize(layer.mlp_in),
            mlp_out=quantize(layer.mlp_out),
        )

    def final_norm(self) -> Norm:
        return self._exact.final_norm()

    def head(self) -> Linear | None:
        head = self._exact.head()
        return head and quantize(head)
