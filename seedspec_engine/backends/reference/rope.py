"""Rope's frequencies."""

import math

import torch
from torch import Tensor

from seedspec_engine.backends.reference import ops
from seedspec_engine.models.description import Rope


def turns_per_token(rope: Rope, head_dim: int) -> Tensor:
    """[head_dim / 2] fp64."""
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float64) / head_dim
    turns = ops.exp(-exponents * ops.log(torch.tensor(rope.theta, dtype=torch.float64))) / math.tau
    if scaling := rope.scaling:
        ramp = turns * scaling.original_context_length - scaling.low_freq_factor
        kept = (ramp / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
        turns = turns * (kept + (1 - kept) / scaling.factor)
    return turns
