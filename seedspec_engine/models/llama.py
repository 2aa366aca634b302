"""Llama 2 and 3, and models that share their layout, such as SmolLM2."""

from collections.abc import Mapping
from typing import Any

from transformers import LlamaConfig

from seedspec_engine.models.description import (
    Activation,
    Architecture,
    Family,
    Layer,
    Linear,
    Norm,
    Rope,
    RopeScaling,
    UnsupportedConfigError,
    require_option,
)


def _describe_rope(options: Mapping[str, Any]) -> Rope:
    require_option(options, "rope_type", "default", "llama3")
    require_option(options, "partial_rotary_factor", 1)
    if not options["rope_theta"] > 0:
        raise UnsupportedConfigError(f"rope_theta is {options['rope_theta']}")
    if options["rope_type"] == "default":
        return Rope(options["rope_theta"])
    scaling = RopeScaling(
        options["factor"],
        options["low_freq_factor"],
        options["high_freq_factor"],
        options["original_max_position_embeddings"],
    )
    if not (scaling.factor > 0 and scaling.high_freq_factor > scaling.low_freq_factor):
        raise UnsupportedConfigError(
            "rope scaling needs factor > 0 and high_freq_factor > low_freq_factor"
        )
    return Rope(options["rope_theta"], scaling)


class Llama(Family):
    @staticmethod
    def describe(config: Mapping[str, Any]) -> Architecture:
        full = LlamaConfig(**config).to_dict()
        require_option(full, "hidden_act", "silu")
        require_option(full, "rope_interleaved", False)
        return Architecture(
            num_layers=full["num_hidden_layers"],
            hidden_size=full["hidden_size"],
            mlp_size=full["intermediate_size"],
            num_heads=full["num_attention_heads"],
            num_kv_heads=full["num_key_value_heads"],
            head_dim=full["head_dim"],
            embedding_rows=full["vocab_size"],
            context_length=full["max_position_embeddings"],
            activation=Activation.SILU_GATED,
            layer_norm=False,
            norm_eps=full["rms_norm_eps"],
            rope=_describe_rope(full["rope_parameters"]),
            tied_head=full["tie_word_embeddings"],
        )

    def embedding(self) -> Linear:
        return self._token_matrix("model.embed_tokens.weight")

    def layer(self, index: int) -> Layer:
        shape, prefix = self.architecture, f"model.layers.{index}"
        hidden, mlp = shape.hidden_size, shape.mlp_size
        queries, keys = shape.num_heads * shape.head_dim, shape.num_kv_heads * shape.head_dim
        return Layer(
            attention_norm=self._norm(f"{prefix}.input_layernorm"),
            qkv=Linear.stack(
                self._linear(f"{prefix}.self_attn.q_proj", queries, hidden),
                self._linear(f"{prefix}.self_attn.k_proj", keys, hidden),
                self._linear(f"{prefix}.self_attn.v_proj", keys, hidden),
            ),
            attention_out=self._linear(f"{prefix}.self_attn.o_proj", hidden, queries),
            mlp_norm=self._norm(f"{prefix}.post_attention_layernorm"),
            mlp_in=Linear.stack(
                self._linear(f"{prefix}.mlp.gate_proj", mlp, hidden),
                self._linear(f"{prefix}.mlp.up_proj", mlp, hidden),
            ),
            mlp_out=self._linear(f"{prefix}.mlp.down_proj", hidden, mlp),
        )

    def final_norm(self) -> Norm:
        return self._norm("model.norm")

    def _norm(self, name: str) -> Norm:
        return Norm(self.checkpoint.read(f"{name}.weight", self.architecture.hidden_size))

    def _linear(self, name: str, outputs: int, inputs: int) -> Linear:
        read, bias = self.checkpoint.read, f"{name}.bias"
        weight = read(f"{name}.weight", outputs, inputs)
        return Linear(weight, read(bias, outputs) if bias in self.checkpoint else None)
