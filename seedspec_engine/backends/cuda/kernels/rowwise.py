"""Norms and activations. They read fp32, and write the next matmul's input."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from seedspec_engine.backends.cuda.kernels import UNFUSED
from seedspec_engine.models.description import Activation, Norm
from seedspec_engine.models.speculator import NORM_EPS, SpeculatorShape

_ACTIVATION_BLOCK = 1024


def norm_on(device: torch.device, norm: Norm) -> Norm:
    return Norm(norm.weight.to(device), None if norm.bias is None else norm.bias.to(device))


def add_and_normalize(
    hidden: Tensor, delta: Tensor | None, norm: Norm, eps: float, center: bool, dtype: torch.dtype
) -> Tensor:
    """Adds `delta` to `hidden` in place, and returns the norm of the sum."""
    rows, size = hidden.shape
    out = torch.empty_like(hidden, dtype=dtype)
    _add_and_normalize[rows,](
        *(hidden, delta, norm.weight, norm.bias, out),
        *(size, triton.next_power_of_2(size), eps, center),
        num_warps=8,
        **UNFUSED,
    )
    return out


def mix(
    projected: Tensor, embedded: Tensor, norm: Norm, shape: SpeculatorShape, dtype: torch.dtype
) -> Tensor:
    """A speculator's next state."""
    rows, size = projected.shape
    out = torch.empty_like(projected, dtype=dtype)
    _mix[rows,](
        *(projected, embedded, norm.weight, norm.bias, out),
        *(size, triton.next_power_of_2(size), NORM_EPS, shape.state_weight, shape.token_weight),
        num_warps=8,
        **UNFUSED,
    )
    return out


def activate(x: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
    is_gated = activation is Activation.SILU_GATED
    rows, size = len(x), x.shape[1] // (2 if is_gated else 1)
    out = x.new_empty(rows, size, dtype=dtype)
    grid = rows, triton.cdiv(size, _ACTIVATION_BLOCK)
    _activate[grid](x, out, size, _ACTIVATION_BLOCK, is_gated, **UNFUSED)
    return out


@triton.jit
def _normalized(
    x: tl.tensor,  # 0 beyond SIZE
    weight: tl.tensor,
    bias: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    EPS: tl.constexpr,
) -> tl.tensor:
    columns = tl.arange(0, BLOCK)
    x *= tl.rsqrt(tl.sum(x * x) / SIZE + EPS)
    x *= tl.load(weight + columns, columns < SIZE)
    if bias is not None:
        x += tl.load(bias + columns, columns < SIZE)
    return x


@triton.jit
def _add_and_normalize(
    hidden: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    EPS: tl.constexpr,
    CENTER: tl.constexpr,
) -> None:
    inside, at = tl.arange(0, BLOCK) < SIZE, tl.program_id(0) * SIZE + tl.arange(0, BLOCK)
    x = tl.load(hidden + at, inside, other=0.0)
    if delta is not None:
        x += tl.load(delta + at, inside, other=0.0)
        # In a short row several warps hold each element, and one must not read another's sum.
        tl.debug_barrier()
        tl.store(hidden + at, x, inside)
    if CENTER:
        x = tl.where(inside, x - tl.sum(x) / SIZE, 0.0)
    tl.store(out + at, _normalized(x, weight, bias, SIZE, BLOCK, EPS), inside)


@triton.jit
def _mix(
    projected: tl.tensor,
    embedded: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    EPS: tl.constexpr,
    STATE_WEIGHT: tl.constexpr,
    TOKEN_WEIGHT: tl.constexpr,
) -> None:
    inside, at = tl.arange(0, BLOCK) < SIZE, tl.program_id(0) * SIZE + tl.arange(0, BLOCK)
    x = STATE_WEIGHT * tl.load(projected + at, inside, other=0.0)
    x += TOKEN_WEIGHT * tl.load(embedded + at, inside, other=0.0)
    x = _normalized(x, weight, bias, SIZE, BLOCK, EPS)
    tl.store(out + at, 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476)), inside)


@triton.jit
def _activate(
    x: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr, GATED: tl.constexpr
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < SIZE
    if GATED:
        gate = tl.load(x + 2 * row * SIZE + columns, inside)
        y = gate / (1.0 + tl.exp(-gate)) * tl.load(x + (2 * row + 1) * SIZE + columns, inside)
    else:
        # GELU's tanh form: (1 + tanh z) / 2 is sigmoid(2z), and 1.59576912 is 2 sqrt(2 / pi).
        y = tl.load(x + row * SIZE + columns, inside)
        y = y / (1.0 + tl.exp(-1.59576912 * (y + 0.044715 * y * y * y)))
    tl.store(out + row * SIZE + columns, y, inside)
