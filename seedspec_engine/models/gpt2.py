"""GPT-2 and DistilGPT2."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import GPT2Config

from seedspec_engine.models.description import (
    Activation,
    Architecture,
    Family,
    Layer,
    Linear,
    Norm,
    require_option,
)


class Gpt2(Family):
    @staticmethod
    def describe(config: Mapping[str, Any]) -> Architecture:
        full = GPT2Config(**config).to_dict()
        require_option(full, "activation_function", "gelu_new", "gelu_pytorch_tanh")
        require_option(full, "scale_attn_weights", True)
        require_option(full, "scale_attn_by_inverse_layer_idx", False)
        require_option(full, "add_cross_attention", False)
        return Architecture(
            num_layers=full["n_layer"],
            hidden_size=full["n_embd"],
            mlp_size=full["n_inner"] or 4 * full["n_embd"],
            num_heads=full["n_head"],
            num_kv_heads=full["n_head"],
            head_dim=full["n_embd"] // full["n_head"],
            embedding_rows=full["vocab_size"],
            context_length=full["n_positions"],
            activation=Activation.GELU_TANH,
            layer_norm=True,
            norm_eps=full["layer_norm_epsilon"],
            rope=None,
            tied_head=full["tie_word_embeddings"],
        )

    def embedding(self) -> Linear:
        return self._token_matrix(self._stored_name("wte.weight"))

    def positions(self) -> Linear:
        shape = self.architecture
        return Linear(self._read("wpe.weight", shape.context_length, shape.hidden_size))

    def layer(self, index: int) -> Layer:
        hidden, mlp = self.architecture.hidden_size, self.architecture.mlp_size
        return Layer(
            attention_norm=self._norm(f"h.{index}.ln_1"),
            qkv=self._linear(f"h.{index}.attn.c_attn", 3 * hidden, hidden),
            attention_out=self._linear(f"h.{index}.attn.c_proj", hidden, hidden),
            mlp_norm=self._norm(f"h.{index}.ln_2"),
            mlp_in=self._linear(f"h.{index}.mlp.c_fc", mlp, hidden),
            mlp_out=self._linear(f"h.{index}.mlp.c_proj", hidden, mlp),
        )

    def final_norm(self) -> Norm:
        return self._norm("ln_f")

    def _stored_name(self, name: str) -> str:
        """The original checkpoints lack the prefix that transformers writes."""
        return name if name in self.checkpoint else f"transformer.{name}"

    def _read(self, name: str, *shape: int) -> torch.Tensor:
        return self.checkpoint.read(self._stored_name(name), *shape)

    def _norm(self, name: str) -> Norm:
        hidden = self.architecture.hidden_size
        return Norm(self._read(f"{name}.weight", hidden), self._read(f"{name}.bias", hidden))

    def _linear(self, name: str, outputs: int, inputs: int) -> Linear:
        transposed = self._read(f"{name}.weight", inputs, outputs)
        return Linear(transposed.T.contiguous(), self._read(f"{name}.bias", outputs))
