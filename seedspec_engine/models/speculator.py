"""IBM's MLP speculator: it guesses a few tokens from the target's hidden state, with no KV.

    state = input_norm(the target's hidden state, where it produced the last token)
    for each stage:
        state = gelu(norm(state_weight * projection(state) + token_weight * embedding[token]))
        token = a pick from head(state)

Its norms are RMS norms, and its GELU is the exact one.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Generic, TypeVar

import torch

from seedspec_engine.checkpoint import Checkpoint
from seedspec_engine.models.description import Linear, Norm, UnsupportedConfigError
from seedspec_engine.models.int8 import quantize, quantized_bytes

MODEL_TYPE = "mlp_speculator"
NORM_EPS = 1e-6

M = TypeVar("M")


@dataclass(frozen=True)
class SpeculatorShape:
    vocab_size: int  # the target's embedding rows
    hidden_size: int  # the target's
    inner_size: int
    num_stages: int
    tied: bool
    scale_input: bool

    @staticmethod
    def describe(config: Mapping[str, Any]) -> "SpeculatorShape":
        full = {
            "inner_dim": 0,
            "n_predict": 3,
            "tie_weights": False,
            "scale_input": False,
            **config,
        }
        full["inner_dim"] = full["inner_dim"] or full.get("emb_dim")
        sizes = ("vocab_size", "emb_dim", "inner_dim", "n_predict")
        for name in sizes:
            if type(full.get(name)) is not int or full[name] < 1:
                raise UnsupportedConfigError(f"{name} is {full.get(name)!r}, not a size")
        switches = ("tie_weights", "scale_input")
        for name in switches:
            if type(full[name]) is not bool:
                raise UnsupportedConfigError(f"{name} is {full[name]!r}, not true or false")
        return SpeculatorShape(*(full[name] for name in (*sizes, *switches)))

    @property
    def state_weight(self) -> float:
        """In fp32, where every libm agrees on it."""
        return float(torch.tensor(0.5 ** (0.5 / self.num_stages), dtype=torch.float32))

    @property
    def token_weight(self) -> float:
        return math.sqrt((1 - self.state_weight * self.state_weight) * self.inner_size / 2)

    @cached_property
    def input_norm(self) -> Norm | None:
        return Norm(torch.full([self.hidden_size], math.sqrt(0.5))) if self.scale_input else None


@dataclass(frozen=True)
class Stage(Generic[M]):
    embedding: M  # [vocabulary, inner]
    projection: M  # [inner, hidden] at the first stage, and then [inner, inner]
    norm: Norm
    head: M  # [vocabulary, inner]


@dataclass(frozen=True)
class Speculator:
    shape: SpeculatorShape
    checkpoint: Checkpoint
    int8: bool = False
    last_stage: int | None = None  # if only the stages up to this one are wanted

    @property
    def dtype(self) -> torch.dtype:
        return torch.int8 if self.int8 else self.checkpoint.dtype

    @property
    def num_stages(self) -> int:
        return self.shape.num_stages if self.last_stage is None else self.last_stage + 1

    @property
    def num_bytes(self) -> int:
        shape = self.shape
        tables = 1 if shape.tied else self.num_stages
        squares = min(self.num_stages - 1, 1 if shape.tied else self.num_stages)
        columns = 2 * tables * shape.vocab_size + shape.hidden_size + squares * shape.inner_size
        num_weights = columns * shape.inner_size
        return quantized_bytes(num_weights) if self.int8 else num_weights * self.dtype.itemsize

    def stages(self, prepare: Callable[[Linear], M]) -> list[Stage[M]]:
        """Each matrix is handed to `prepare` as it is read, and once however many share it."""
        shape, inner = self.shape, self.shape.inner_size

        @cache
        def matrix(name: str, *size: int) -> M:
            linear = Linear(self._read(f"{name}.weight", *size))
            return prepare(quantize(linear) if self.int8 else linear)

        def stage(index: int) -> Stage[M]:
            own, projection = (0, min(index, 1)) if shape.tied else (index, index)
            return Stage(
                matrix(f"emb.{own}", shape.vocab_size, inner),
                matrix(f"proj.{projection}", inner, inner if index else shape.hidden_size),
                Norm(self._read(f"ln.{own}.weight", inner), self._read(f"ln.{own}.bias", inner)),
                matrix(f"head.{own}", shape.vocab_size, inner),
            )

        return [stage(index) for index in range(self.num_stages)]

    def _read(self, name: str, *size: int) -> torch.Tensor:
        prefixed = f"speculator.{name}"
        return self.checkpoint.read(prefixed if prefixed in self.checkpoint else name, *size)
