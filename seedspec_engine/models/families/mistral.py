"""Mistral and Ministral, which add a sliding window to Llama, and Mixtral, which adds experts."""

from seedspec_engine.models.families.llama import Llama
from seedspec_engine.models.families.mixture import Mixture
from seedspec_engine.program.ops import Op


class Mistral(Llama):
    has_windows = True


class Mixtral(Mixture, Mistral):
    has_layer_types = False
    expert_modules = ("w1", "w3", "w2")

    def spellings(self, name: str) -> list[str]:
        return [
            *super().spellings(name.replace(".mlp.", ".block_sparse_moe.")),
            *super().spellings(name),
        ]

    def mlp(self, x: Op, index: int) -> Op:
        return self.mixture(x, f"model.layers.{index}.mlp", "gate", self.size("intermediate_size"))
