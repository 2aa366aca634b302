"""Rope's frequencies."""

import math

import torch
from torch import Tensor

from seedspec_engine.backends.reference import exact
from seedspec_engine.program.rope import Rope


def turns_per_token(rope: Rope) -> Tensor:
    """Returns each pair's, in fp64."""
    exponents = torch.arange(0, rope.size, 2, dtype=torch.float64) / rope.size
    log_theta = exact.log(torch.tensor(rope.theta, dtype=torch.float64))
    turns = exact.exp(-exponents * log_theta) / math.tau
    return torch.tensor(rope.scaled(turns.tolist()), dtype=torch.float64)
