"""Weight matrices on the device: products with them, and rows of them."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from seedspec_engine.backends.cuda.kernels import UNFUSED
from seedspec_engine.backends.cuda.tuning import Tuning
from seedspec_engine.program.weights import INT8_GROUP, Matrix

WIDE_OUTPUTS = 16384  # a matrix with this many fills every multiprocessor with wide tiles
_GROUP = tl.constexpr(INT8_GROUP)


def operand_dtype(weights: torch.dtype) -> torch.dtype:
    """Returns the type of a matmul's input, and of keys and values. Sums are fp32."""
    return torch.bfloat16 if weights == torch.int8 else weights


def empty_rows(rows: int, width: int, device: torch.device) -> Tensor:
    """Returns an fp32 buffer, in one of few sizes. PyTorch keeps a block for each new largest size,
    which a worker that shares the card can't take back.
    """
    rounded = triton.next_power_of_2(rows)
    return torch.empty(rounded, width, dtype=torch.float32, device=device)[:rows]


class Tile(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int


def tiles_for(dtype: torch.dtype, outputs: int) -> tuple[Tile, Tile, Tile]:
    """Returns a matrix's tiles for decoding, for a middling batch and for prefill.

    With few rows, only the outputs spread a product over the multiprocessors, so a small matrix
    gets narrow tiles, and many stages keep its weights coming. Each tile fits the 99 KB of shared
    memory that every GPU since Ampere has.
    """
    if dtype == torch.float32:
        return (Tile(32, 32, 4, 3),) * 3
    if dtype == torch.int8:
        # Hopper has another instruction for under 64 outputs, for which Triton would deal widened
        # weights out in another order.
        return Tile(16, 64, 4, 8), Tile(64, 64, 4, 4), Tile(64, 128, 8, 4)
    if outputs < WIDE_OUTPUTS:
        return Tile(32, 32, 4, 8), Tile(64, 64, 4, 6), Tile(128, 128, 8, 3)
    return Tile(32, 64, 4, 4), Tile(64, 128, 4, 4), Tile(128, 128, 8, 3)


class Groups(NamedTuple):
    """The choices that each expert computes. kernels/experts.py makes these."""

    choices: Tensor  # [experts, rows], of which each expert fills its first
    sizes: Tensor  # [experts]
    top_k: int


@dataclass(frozen=True)
class DeviceMatrix:
    """A matrix, or with one more dimension in front, a layer's experts."""

    weight: Tensor  # [outputs, inputs]
    scales: Tensor | None  # [groups, outputs], fp32, for int8 weights
    bias: Tensor | None
    tuning: Tuning

    @staticmethod
    def of(matrix: Matrix, device: torch.device, tuning: Tuning) -> "DeviceMatrix":
        scales, bias = matrix.scales, matrix.bias
        return DeviceMatrix(
            matrix.weight.to(device).contiguous(),
            None if scales is None else scales.to(device).T.float().contiguous(),
            None if bias is None else bias.to(device),
            tuning,
        )

    @property
    def operand_dtype(self) -> torch.dtype:
        return operand_dtype(self.weight.dtype)

    def apply(self, x: Tensor) -> Tensor:
        """Multiplies [rows, inputs], to give [rows, outputs] in fp32.

        The tile follows the number of rows, but its depth does not: in every tile, an output is
        one chain of the same steps along the inputs.
        """
        return self._multiply(x, len(x), None)

    def apply_grouped(self, x: Tensor, groups: Groups) -> Tensor:
        """Multiplies each choice by its own expert, to give [choices, outputs] in fp32. `x` has a
        row for each choice, or one for all of a row's.
        """
        return self._multiply(x, groups.choices.shape[1], groups)

    def _multiply(self, x: Tensor, rows: int, groups: Groups | None) -> Tensor:
        (outputs, inputs), dtype = self.weight.shape[-2:], self.weight.dtype
        limits = self.tuning.tile_limits
        form = bisect_left(limits, rows) if limits else 1
        # An expert gets a small share of a prefill's rows, which would not fill the largest tile.
        tile = tiles_for(dtype, outputs)[min(form, 1) if groups else form]
        depth = 32 if dtype == torch.float32 else INT8_GROUP
        choices, sizes, top_k = groups or (None, None, 1)
        out = empty_rows(rows * top_k, outputs, x.device)
        # Row tiles vary fastest, so that programs which run together read the same weights.
        tiles = triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs)
        _matmul[(*tiles, len(self.weight) if groups else 1)](
            *(x.to(self.operand_dtype).contiguous(), self.weight, self.scales, self.bias, out),
            *(choices, sizes, rows, outputs, inputs, len(out) // len(x)),
            *(inputs % depth == 0, tile.rows, tile.outputs, depth),
            num_warps=tile.warps,
            num_stages=tile.stages,
            **UNFUSED,
        )
        return out

    def look_up(self, indices: Tensor) -> Tensor:
        """Returns [rows, inputs] in fp32. A negative index counts as 0."""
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
    choices: tl.tensor,  # if it is grouped
    sizes: tl.tensor,
    num_rows: tl.tensor,
    num_outputs: tl.tensor,  # not constants, so that matrices share compilations
    num_inputs: tl.tensor,
    SHARING: tl.constexpr,  # the rows of `out` that read one row of `x`
    WHOLE_STEPS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    """Computes one tile of a matmul.

    The weights are the left operand, which tensor cores take from registers. So int8 weights are
    widened there, and a tile may have few rows.
    """
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[None, :]
    outputs = tl.program_id(1).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[:, None]
    depths = tl.arange(0, TILE_DEPTH)
    is_row, is_output = rows < num_rows, outputs < num_outputs
    if choices is not None:
        expert = tl.program_id(2).to(tl.int64)
        size = tl.load(sizes + expert)
        if tl.program_id(0) * TILE_ROWS >= size:  # so an expert that no row chose is not read
            return
        is_row = rows < size
        rows = tl.load(choices + expert * num_rows + rows, is_row, other=0).to(tl.int64)
        weight += expert * num_outputs * num_inputs
        if scales is not None:
            scales += expert * tl.cdiv(num_inputs, _GROUP) * num_outputs
        if bias is not None:
            bias += expert * num_outputs
    weight += outputs * num_inputs + depths[None, :]
    x += rows // SHARING * num_inputs + depths[:, None]

    total = tl.zeros([TILE_OUTPUTS, TILE_ROWS], tl.float32)
    for first in range(0, num_inputs, TILE_DEPTH):
        if WHOLE_STEPS:
            left = tl.load(weight + first, is_output, other=0)
            right = tl.load(x + first, is_row, other=0.0)
        else:
            is_depth = first + depths < num_inputs
            left = tl.load(weight + first, is_output & is_depth[None, :], other=0)
            right = tl.load(x + first, is_row & is_depth[:, None], other=0.0)
        if scales is None:
            total = tl.dot(left, right, total, input_precision="ieee")
        else:
            scale = tl.load(scales + first // _GROUP * num_outputs + outputs, is_output, other=0.0)
            product = tl.dot(left.to(right.dtype), right)
            total = tl.fma(product, tl.broadcast_to(scale, product.shape), total)
    if bias is not None:
        total += tl.load(bias + outputs, is_output, other=0.0)
    tl.store(out + rows * num_outputs + outputs, total, is_row & is_output)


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
