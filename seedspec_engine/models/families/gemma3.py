"""Gemma 3's language model, alone or from a checkpoint that also sees images."""

import math
import re
from collections.abc import Mapping
from typing import Any, cast

from transformers import PretrainedConfig

from seedspec_engine.models.families.llama import Llama
from seedspec_engine.program.ops import Activation, Nonlinearity, Norm, Op


class Gemma3(Llama):
    """Llama with norms on both sides of each block, and a rope for each type of layer."""

    supported = (
        ("hidden_activation", "gelu_pytorch_tanh", "gelu_new"),
        ("attn_logit_softcapping", None),
        ("final_logit_softcapping", None),
        ("use_bidirectional_attention", False, None),
        ("is_causal", True),
    )
    has_windows = True

    def embed(self) -> Op:
        return super().embed() * math.sqrt(self.hidden_size)

    def layer(self, x: Op, index: int) -> Op:
        at = f"model.layers.{index}"
        attended = self.attention(self.norm(x, f"{at}.input_layernorm"), index)
        x = x + self.norm(attended, f"{at}.post_attention_layernorm")
        fed = self.mlp(self.norm(x, f"{at}.pre_feedforward_layernorm"), index)
        return x + self.norm(fed, f"{at}.post_feedforward_layernorm")

    def norm(self, x: Op, module: str, size: int | None = None) -> Op:
        offset = self.vector(f"{module}.weight", size or x.width)
        return Norm(x, lambda: 1 + offset(), self.config.rms_norm_eps)

    def qk_norm(self, x: Op, module: str) -> Op:
        return self.norm(x, module, self.heads.head_dim)

    def score_divisor(self) -> float:
        return math.sqrt(self.positive("query_pre_attn_scalar"))

    @property
    def activation(self) -> Activation:
        return Activation(Nonlinearity.GELU_TANH, gated=True)


class Gemma3Multimodal(Gemma3):
    unused_tensors = re.compile(r"(^|\.)(vision_tower|multi_modal_projector)\.")

    def with_defaults(self, config: Mapping[str, Any]) -> PretrainedConfig:
        whole: Any = super().with_defaults(config)
        text = whole.text_config
        text.tie_word_embeddings = whole.tie_word_embeddings
        return cast(PretrainedConfig, text)

    def spellings(self, name: str) -> list[str]:
        return [f"language_model.{name}", name.replace("model.", "model.language_model.", 1)]
