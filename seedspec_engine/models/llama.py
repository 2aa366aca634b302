"""Llama 2 and 3, which SmolLM2 follows too, and three small variations: Mistral, Qwen2, Qwen3."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transformers import LlamaConfig, MistralConfig, PretrainedConfig, Qwen2Config, Qwen3Config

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

_QKV = frozenset({"q_proj", "k_proj", "v_proj"})
_ATTENTION = _QKV | {"o_proj"}
_MLP = frozenset({"gate_proj", "up_proj", "down_proj"})


def _describe_rope(options: Mapping[str, Any]) -> Rope:
    require_option(options, "rope_type", "default", "llama3")
    require_option(options, "partial_rotary_factor", 1)
    if not (options["rope_theta"] or 0) > 0:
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


def _describe_windows(full: Mapping[str, Any]) -> tuple[int | None, ...]:
    """Without `layer_types`, every layer has the window."""
    num_layers, window = full["num_hidden_layers"], full["sliding_window"]
    if not (kinds := full.get("layer_types")):
        return tuple([window] * num_layers)
    for kind in kinds:
        require_option({"layer_types": kind}, "layer_types", "full_attention", "sliding_attention")
    if len(kinds) != num_layers:
        raise UnsupportedConfigError(f"layer_types has {len(kinds)} of {num_layers} layers")
    if window is None and "sliding_attention" in kinds:
        raise UnsupportedConfigError("layer_types has sliding_attention, but there is no window")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _describe(
    full: Mapping[str, Any], biased: frozenset[str], windows: tuple[int | None, ...] = ()
) -> Architecture:
    """`full` is a config with its family's defaults filled in."""
    require_option(full, "hidden_act", "silu")
    require_option(full, "rope_interleaved", False)
    require_option(full, "is_causal", True)
    require_option(full, "dual_chunk_attention_config", None)
    return Architecture(
        num_layers=full["num_hidden_layers"],
        hidden_size=full["hidden_size"],
        mlp_size=full["intermediate_size"],
        num_heads=full["num_attention_heads"],
        num_kv_heads=full["num_key_value_heads"],
        head_dim=full.get("head_dim") or full["hidden_size"] // full["num_attention_heads"],
        embedding_rows=full["vocab_size"],
        context_length=full["max_position_embeddings"],
        activation=Activation.SILU_GATED,
        layer_norm=False,
        norm_eps=full["rms_norm_eps"],
        rope=_describe_rope(full["rope_parameters"]),
        tied_head=full["tie_word_embeddings"],
        windows=windows,
        biased=biased,
    )


def _with_defaults(defaults: type[PretrainedConfig], config: Mapping[str, Any]) -> dict[str, Any]:
    if config.get("num_attention_heads") == 0:  # transformers would only say "division by zero"
        raise UnsupportedConfigError("num_attention_heads is 0")
    return defaults(**config).to_dict()


class Llama(Family):
    @staticmethod
    def describe(config: Mapping[str, Any]) -> Architecture:
        full = _with_defaults(LlamaConfig, config)
        attention = _ATTENTION if full["attention_bias"] else frozenset()
        return _describe(full, attention | _MLP if full["mlp_bias"] else attention)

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
            window=shape.windows[index] if shape.windows else None,
        )

    def final_norm(self) -> Norm:
        return self._norm("model.norm")

    def _norm(self, name: str) -> Norm:
        return Norm(self.checkpoint.read(f"{name}.weight", self.architecture.hidden_size))

    def _linear(self, name: str, outputs: int, inputs: int) -> Linear:
        read = self.checkpoint.read
        weight = read(f"{name}.weight", outputs, inputs)
        is_biased = name.rpartition(".")[2] in self.architecture.biased
        return Linear(weight, read(f"{name}.bias", outputs) if is_biased else None)


class Mistral(Llama):
    """A sliding window."""

    @staticmethod
    def describe(config: Mapping[str, Any]) -> Architecture:
        full = _with_defaults(MistralConfig, config)
        return _describe(full, frozenset(), _describe_windows(full))


class Qwen2(Llama):
    """Biases on the queries, keys and values, and perhaps a window in the later layers."""

    @staticmethod
    def describe(config: Mapping[str, Any]) -> Architecture:
        full = _with_defaults(Qwen2Config, config)
        return _describe(full, _QKV, _describe_windows(full))


class Qwen3(Llama):
    """A norm on each head's queries and keys, and Qwen2's windows."""

    @staticmethod
    def describe(config: Mapping[str, Any]) -> Architecture:
        full = _with_defaults(Qwen3Config, config)
        biased = _ATTENTION if full["attention_bias"] else frozenset()
        return _describe(full, biased, _describe_windows(full))

    def layer(self, index: int) -> Layer:
        prefix, size = f"model.layers.{index}.self_attn", self.architecture.head_dim
        return replace(
            super().layer(index),
            query_norm=Norm(self.checkpoint.read(f"{prefix}.q_norm.weight", size)),
            key_norm=Norm(self.checkpoint.read(f"{prefix}.k_norm.weight", size)),
        )
