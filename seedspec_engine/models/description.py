"""A model as a description that any backend can execute.

Every family is one pre-norm decoder:

    x = embedding[token] (+ positions[position])
    for each layer:
        x += attention_out(attention(rope(head_norms(qkv(attention_norm(x))))))
        x += mlp_out(activation(mlp_in(mlp_norm(x))))
    logits = head(final_norm(x))
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from seedspec_engine.checkpoint import Checkpoint

INT8_GROUP = 64  # inputs whose weights share a scale; the native kernels' kGroup


class UnsupportedConfigError(Exception):
    """A config.json asks for something that is not implemented, or makes no sense."""


class Activation(Enum):
    SILU_GATED = auto()  # silu(first half) * second half
    GELU_TANH = auto()


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3.1's."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context_length: int


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: RopeScaling | None = None


@dataclass(frozen=True)
class Architecture:
    num_layers: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    embedding_rows: int  # the vocabulary, and any padding
    context_length: int
    activation: Activation
    layer_norm: bool  # as against RMS norm
    norm_eps: float
    rope: Rope | None  # None where positions are learned
    tied_head: bool
    windows: tuple[int | None, ...] = ()  # by layer, if any has one
    biased: frozenset[str] = frozenset()  # for a family that leaves it open: the layers with biases

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is int and value < 1:
                raise UnsupportedConfigError(f"{name} comes to {value}")
        if self.num_heads % self.num_kv_heads:
            raise UnsupportedConfigError(
                f"{self.num_heads} heads do not divide into {self.num_kv_heads} groups"
            )
        if not all(type(size) is int and 0 < size < 2**31 for size in {*self.windows} - {None}):
            raise UnsupportedConfigError("sliding_window is not a positive number of tokens")
        if self.rope and self.head_dim % 2:
            raise UnsupportedConfigError(f"rope needs an even head_dim, not {self.head_dim}")

    @property
    def kv_values_per_token(self) -> int:
        return self.num_layers * 2 * self.num_kv_heads * self.head_dim


@dataclass(frozen=True)
class Linear:
    weight: torch.Tensor  # [outputs, inputs], in the model's dtype
    bias: torch.Tensor | None = None  # [outputs], fp32
    scales: torch.Tensor | None = None  # [outputs, groups], bf16: what an int8 weight counts in

    def rows(self, outputs: slice | torch.Tensor) -> torch.Tensor:
        """Some outputs' weights, in fp32, which holds them exactly."""
        weight = self.weight[outputs].float()
        if self.scales is None:
            return weight
        return weight * self.scales[outputs].repeat_interleave(INT8_GROUP, 1)[:, : weight.shape[1]]

    @staticmethod
    def stack(*parts: "Linear") -> "Linear":
        """One layer whose outputs are those of the parts, end to end."""
        biases = [part.bias for part in parts if part.bias is not None]
        weight = torch.cat([part.weight for part in parts])
        return Linear(weight, torch.cat(biases) if biases else None)


@dataclass(frozen=True)
class Norm:
    weight: torch.Tensor  # fp32
    bias: torch.Tensor | None = None


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear  # queries, then keys, then values
    attention_out: Linear
    mlp_norm: Norm
    mlp_in: Linear
    mlp_out: Linear
    query_norm: Norm | None = None  # RMS norms of each head: both, or neither
    key_norm: Norm | None = None
    window: int | None = None  # the most tokens that a query sees, itself included


class Model(ABC):
    """The shape and the weights of the decoder above.

    Weights are read when they are asked for, so a backend that repacks them holds only one
    layer twice.
    """

    def __init__(self, architecture: Architecture, checkpoint: Checkpoint, vocab_size: int) -> None:
        self.architecture = architecture
        self.checkpoint = checkpoint
        # Rows past the tokenizer's ids are padding, and take no part in sampling or logprobs.
        self.vocab_size = min(vocab_size, architecture.embedding_rows)

    @property
    def dtype(self) -> torch.dtype:
        """Of its matrices."""
        return self.checkpoint.dtype

    @property
    def num_bytes(self) -> int:
        return self.checkpoint.num_weights * self.dtype.itemsize

    @abstractmethod
    def embedding(self) -> Linear: ...

    def positions(self) -> Linear | None:
        return None

    @abstractmethod
    def layer(self, index: int) -> Layer: ...

    @abstractmethod
    def final_norm(self) -> Norm: ...

    @abstractmethod
    def head(self) -> Linear | None:
        """None if the head is the embedding."""


class Family(Model):
    """Maps one family's config and tensor names onto the decoder."""

    @staticmethod
    @abstractmethod
    def describe(config: Mapping[str, Any]) -> Architecture:
        """Reads config.json. Raises UnsupportedConfigError for what it would have to ignore."""

    def head(self) -> Linear | None:
        tied = self.architecture.tied_head
        if tied and "lm_head.weight" not in self.checkpoint:
            return None
        head = self._token_matrix("lm_head.weight")
        # Some tied checkpoints store the matrix twice. If the two differ, both are meant.
        return None if tied and torch.equal(head.weight, self.embedding().weight) else head

    def _token_matrix(self, name: str) -> Linear:
        shape = self.architecture
        return Linear(self.checkpoint.read(name, shape.embedding_rows, shape.hidden_size))


def require_option(config: Mapping[str, Any], name: str, *supported: object) -> None:
    """The option must be absent, or have one of the supported values."""
    if (value := config.get(name, supported[0])) not in supported:
        choices = " or ".join(map(repr, supported))
        raise UnsupportedConfigError(f"{name} is {value!r}, and only {choices} is implemented")
