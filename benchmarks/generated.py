"""Models of published shapes with made-up weights, so that nothing is downloaded."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from seedspec_engine.checkpoint import Checkpoint
from seedspec_engine.models import FAMILIES
from seedspec_engine.models.description import Model
from seedspec_engine.models.speculator import Speculator, SpeculatorShape

LLAMA_31_8B: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
LLAMA_3_8B_ACCELERATOR: dict[str, Any] = {
    "vocab_size": 128256,
    "emb_dim": 4096,
    "inner_dim": 3072,
    "n_predict": 4,
}


class MadeUp(Checkpoint):
    """Its tensors come from a function of their names and shapes."""

    def __init__(self, dtype: torch.dtype, make: Callable[[str, tuple[int, ...]], Tensor]) -> None:
        self.name, self.dtype, self._make = "generated", dtype, make

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, *shape: int) -> Tensor:
        return self._make(name, shape).to(self.dtype if len(shape) == 2 else torch.float32)


def model_of(config: Mapping[str, Any], checkpoint: Checkpoint) -> Model:
    family = FAMILIES[config["model_type"]]
    return family(family.describe(config), checkpoint, config["vocab_size"])


def speculator_of(config: Mapping[str, Any], checkpoint: Checkpoint, int8: bool) -> Speculator:
    return Speculator(SpeculatorShape.describe(config), checkpoint, int8)
