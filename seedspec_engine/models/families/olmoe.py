"""OLMoE: Llama with experts, and with a norm on all heads' queries or keys at once."""

from seedspec_engine.models.families.mixture import Mixture
from seedspec_engine.program.ops import Op


class Olmoe(Mixture):
    supported = (*Mixture.supported, ("clip_qkv", None))

    def qk_norm(self, x: Op, module: str) -> Op:
        return self.norm(x, module)

    def mlp(self, x: Op, index: int) -> Op:
        at, size = f"model.layers.{index}.mlp", self.size("intermediate_size")
        return self.mixture(x, at, "gate", size, renormalize=self.config.norm_topk_prob)
