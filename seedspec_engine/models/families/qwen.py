"""Qwen2 and Qwen2.5, Qwen3, and Qwen3 with experts."""

from seedspec_engine.models.families.llama import Llama
from seedspec_engine.models.families.mixture import MOST_EXPERTS, Mixture
from seedspec_engine.program.ops import Op


class Qwen2(Llama):
    """Llama with biases on the queries, keys and values, and perhaps a window in later layers."""

    has_windows = True

    def has_bias(self, module: str) -> bool:
        return module.endswith(("q_proj", "k_proj", "v_proj"))


class Qwen3(Llama):
    """Llama with a norm on each head's queries and keys, and Qwen2's windows."""

    has_windows = True

    def qk_norm(self, x: Op, module: str) -> Op:
        return self.norm(x, module, self.heads.head_dim)


class Qwen3Moe(Mixture, Qwen3):
    has_layer_types = False

    @property
    def num_experts(self) -> int:
        return self.size("num_experts", MOST_EXPERTS)

    def mlp(self, x: Op, index: int) -> Op:
        if index in self.config.mlp_only_layers or (index + 1) % self.size("decoder_sparse_step"):
            return super().mlp(x, index)
        at, size = f"model.layers.{index}.mlp", self.size("moe_intermediate_size")
        return self.mixture(x, at, "gate", size, renormalize=self.config.norm_topk_prob)
