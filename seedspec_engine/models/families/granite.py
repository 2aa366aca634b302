"""Granite 3, dense and with experts: Llama with four multipliers."""

from seedspec_engine.models.families.llama import Llama
from seedspec_engine.models.families.mixture import Mixture
from seedspec_engine.program.ops import Op


class Granite(Llama):
    def embed(self) -> Op:
        return super().embed() * self.positive("embedding_multiplier")

    def layer(self, x: Op, index: int) -> Op:
        at, share = f"model.layers.{index}", self.positive("residual_multiplier")
        x = x + self.attention(self.norm(x, f"{at}.input_layernorm"), index) * share
        return x + self.mlp(self.norm(x, f"{at}.post_attention_layernorm"), index) * share

    def score_divisor(self) -> float:
        return 1 / self.positive("attention_multiplier")

    def logit_scale(self) -> float:
        return 1 / self.positive("logits_scaling")


class GraniteMoe(Mixture, Granite):
    def spellings(self, name: str) -> list[str]:
        published = (
            name.replace("experts.gate_up_proj", "input_linear.weight")
            .replace("experts.down_proj", "output_linear.weight")
            .replace("router.weight", "router.layer.weight")
        )
        return [*super().spellings(published), *super().spellings(name)]

    def mlp(self, x: Op, index: int) -> Op:
        at = f"model.layers.{index}.block_sparse_moe"
        return self.mixture(x, at, "router", self.size("intermediate_size"))
