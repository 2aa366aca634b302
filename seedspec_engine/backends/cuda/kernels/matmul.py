"""Weight matrices on the device: products with them, and rows of them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from seedspec_engine.backends.cuda.kernels import UNFUSED
from seedspec_engine.models.description import INT8_GROUP, Linear

_GROUP = tl.constexpr(INT8_GROUP)


def operand_dtype(weights: torch.dtype) -> torch.dtype:
    """Of a matmul's input, and of keys and values. Sums and the residual stream are fp32."""
    return torch.bfloat16 if weights == torch.int8 else weights


def empty_rows(rows: int, width: int, device: torch.device) -> Tensor:
    """In fp32. PyTorch keeps a block for each new largest size, which a worker that shares the card
    can't take back, so there are few sizes.
    """
    rounded = triton.next_power_of_2(rows)
    return torch.empty(rounded, width, dtype=torch.float32, device=device)[:rows]


class _Tile(NamedTuple):
    rows: int
    outputs: int
    depth: int
    stages: int


def _tile_for(dtype: torch.dtype, outputs: int) -> _Tile:
    """With few rows, only the outputs spread a product over the multiprocessors, so a small matrix
    gets narrow tiles. Each fits the 99 KB of shared memory that every GPU since Ampere has.
    """
    if dtype == torch.float32:
        return _Tile(32, 32, 32, 3)
    if dtype == torch.int8:
        return _Tile(64, 32 if outputs < 8192 else 64, INT8_GROUP, 4)
    return _Tile(64, 32, 128, 4) if outputs < 16384 else _Tile(64, 128, 64, 4)


@dataclass(frozen=True)
class Matrix:
    weight: Tensor  # [outputs, inputs]
    scales: Tensor | None  # [groups, outputs], fp32, for int8 weights
    bias: Tensor | None

    @staticmethod
    def of(linear: Linear, device: torch.device) -> "Matrix":
        scales, bias = linear.scales, linear.bias
        return Matrix(
            linear.weight.to(device).contiguous(),
            None if scales is None else scales.to(device).T.float().contiguous(),
            None if bias is None else bias.to(device),
        )

    def apply(self, x: Tensor) -> Tensor:
        """[rows, inputs] in the operand dtype, to [rows, outputs] in fp32."""
        rows, (outputs, inputs) = len(x), self.weight.shape
        tile = _tile_for(self.weight.dtype, outputs)
        out = empty_rows(rows, outputs, x.device)
        # Row tiles vary fastest, so that programs which run together read the same weights.
        _matmul[triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs)](
            *(x, self.weight, self.scales, self.bias, out, rows),
            *(outputs, inputs, tile.rows, tile.outputs, tile.depth),
            num_stages=tile.stages,
            **UNFUSED,
        )
        return out

    def look_up(self, indices: Tensor) -> Tensor:
        """[rows, inputs] in fp32. A negative index counts as 0."""
        outputs, inputs = self.weight.shape
        out = indices.new_empty(len(indices), inputs, dtype=torch.float32)
        _look_up[len(indices),](
            *(indices, self.weight, self.scales, out),
            *(outputs, inputs, triton.next_power_of_2(inputs)),
            **UNFUSED,
        )
        return out


@triton.jit(do_not_specialize=["num_rows"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    outputs = tl.program_id(1).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]
    depths = tl.arange(0, TILE_DEPTH)
    is_row, is_output = rows < num_rows, outputs < OUTPUTS
    x += rows * INPUTS + depths[None, :]
    weight += outputs * INPUTS + depths[:, None]

    total = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    for first in range(0, INPUTS, TILE_DEPTH):
        if INPUTS % TILE_DEPTH == 0:
            left = tl.load(x + first, is_row, other=0.0)
            right = tl.load(weight + first, is_output, other=0)
        else:
            is_depth = first + depths < INPUTS
            left = tl.load(x + first, is_row & is_depth[None, :], other=0.0)
            right = tl.load(weight + first, is_output & is_depth[:, None], other=0)
        if scales is None:
            total = tl.dot(left, right, total, input_precision="ieee")
        else:
            scale = tl.load(scales + first // _GROUP * OUTPUTS + outputs, is_output, other=0.0)
            total += tl.dot(left, right.to(left.dtype)) * scale
    if bias is not None:
        total += tl.load(bias + outputs, is_output, other=0.0)
    tl.store(out + rows * OUTPUTS + outputs, total, is_row & is_output)


@triton.jit
def _look_up(
    indices: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    index, inside = tl.maximum(tl.load(indices + row), 0).to(tl.int64), columns < INPUTS
    values = tl.load(weight + index * INPUTS + columns, inside).to(tl.float32)
    if scales is not None:
        values *= tl.load(scales + columns // _GROUP * OUTPUTS + index, inside)
    tl.store(out + row * INPUTS + columns, values, inside)
