"""Any model, with its matrices rounded to int8.

Each group of an output's weights has its own scale. Only correctly rounded, elementwise operations
are used here, so every machine arrives at the same integers.
"""

from dataclasses import replace

import torch

from seedspec_engine.models.description import INT8_GROUP, Layer, Linear, Model, Norm

_BLOCK_ELEMENTS = 1 << 18  # widened to fp32 at once; it has no effect on the result


def quantize(linear: Linear) -> Linear:
    outputs, inputs = linear.weight.shape
    groups = -(-inputs // INT8_GROUP)
    integers = torch.empty(outputs, inputs, dtype=torch.int8)
    scales = torch.empty(outputs, groups, dtype=torch.bfloat16)
    step = max(1, _BLOCK_ELEMENTS // inputs)
    for first in range(0, outputs, step):
        rows = slice(first, first + step)
        block = torch.zeros(len(integers[rows]), groups, INT8_GROUP)
        block.flatten(1)[:, :inputs] = linear.weight[rows]
        peaks = block.abs().amax(2).clamp(min=2.0**-100)
        # Rounding to bf16 takes less than 1/256 off a scale, so a peak still rounds to 127.
        scales[rows] = peaks / torch.full_like(peaks, 127)
        integers[rows] = block.div_(scales[rows, :, None]).round_().flatten(1)[:, :inputs]
    return Linear(integers, linear.bias, scales)


def quantized_bytes(num_weights: int) -> int:
    return num_weights * (INT8_GROUP + 2) // INT8_GROUP


class Int8Model(Model):
    def __init__(self, exact: Model) -> None:
        super().__init__(exact.architecture, exact.checkpoint, exact.vocab_size)
        self._exact = exact

    @property
    def num_bytes(self) -> int:
        return quantized_bytes(self.checkpoint.num_weights)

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
