"""Rotary position embeddings, and the ways in which models stretch them over a longer context.

Frequencies are in turns for each token. Everything here is a correctly rounded operation on fp64,
so every machine arrives at the same ones.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Context, Decimal


def ln(x: float) -> float:
    """Returns the natural logarithm. libm's last bit differs between versions; this one's can't."""
    return float(Decimal(x).ln(Context(prec=40)))


@dataclass(frozen=True)
class Llama3Scaling:
    """Divides slow frequencies by `factor`, keeps fast ones, and blends those between."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context_length: int

    def multiplier(self, turns: float) -> float:
        ramp = turns * self.original_context_length - self.low_freq_factor
        kept = min(max(ramp / (self.high_freq_factor - self.low_freq_factor), 0.0), 1.0)
        return kept + (1.0 - kept) / self.factor


@dataclass(frozen=True)
class Rope:
    """Turns each pair (i, i + size / 2) of a head's first `size` values, and leaves the rest.

    Before scaling, pair i turns by theta^(-2i / size) radians for each token.
    """

    size: int
    theta: float
    scaling: Llama3Scaling | tuple[float, ...] | None = None  # or a multiplier for each pair
    magnitude: float = 1.0  # it multiplies the cosines and sines

    def scaled(self, turns: Sequence[float]) -> list[float]:
        """Returns the pairs' frequencies, given those before scaling.

        Each backend works those out with its own `exp`, on which its released bits depend.
        """
        if isinstance(self.scaling, Llama3Scaling):
            return [each * self.scaling.multiplier(each) for each in turns]
        multipliers = self.scaling or [1.0] * len(turns)
        return [each * multiplier for each, multiplier in zip(turns, multipliers, strict=True)]


def yarn_multipliers(
    rope: Rope, factor: float, original_length: int, betas: tuple[float, float], truncate: bool
) -> tuple[float, ...]:
    """Returns YaRN's scaling of `rope`. Pairs that turn more than betas[0] times in the original
    context are kept, those that turn less than betas[1] times are divided by `factor`, and those
    between are blended.
    """
    low, high = (
        rope.size * ln(original_length / (turns * math.tau)) / (2 * ln(rope.theta))
        for turns in betas
    )
    if truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.size - 1)
    ramps = ((pair - low) / (high - low or 0.001) for pair in range(rope.size // 2))
    shares = (min(max(ramp, 0.0), 1.0) for ramp in ramps)
    return tuple(1 - share + share / factor for share in shares)
