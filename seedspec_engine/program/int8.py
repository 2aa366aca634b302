"""Rounds a matrix to int8.

Each group of an output's weights has its own scale. Only correctly rounded, elementwise operations
are used here, so every machine arrives at the same integers.
"""

import torch

from seedspec_engine.program.weights import INT8_GROUP, Matrix

_BLOCK_ELEMENTS = 1 << 18  # widened to fp32 at once; it has no effect on the result


def quantize(matrix: Matrix) -> Matrix:
    outputs, inputs = matrix.weight.shape
    groups = -(-inputs // INT8_GROUP)
    integers = torch.empty(outputs, inputs, dtype=torch.int8)
    scales = torch.empty(outputs, groups, dtype=torch.bfloat16)
    step = max(1, _BLOCK_ELEMENTS // inputs)
    for first in range(0, outputs, step):
        rows = slice(first, first + step)
        block = torch.zeros(len(integers[rows]), groups, INT8_GROUP)
        block.flatten(1)[:, :inputs] = matrix.weight[rows]
        peaks = block.abs().amax(2).clamp(min=2.0**-100)
        # Rounding to bf16 takes less than 1/256 off a scale, so a peak still rounds to 127.
        scales[rows] = peaks / torch.full_like(peaks, 127)
        integers[rows] = block.div_(scales[rows, :, None]).round_().flatten(1)[:, :inputs]
    return Matrix(integers, matrix.bias, scales)


def quantized_bytes(num_weights: int) -> int:
    return num_weights * (INT8_GROUP + 2) // INT8_GROUP
