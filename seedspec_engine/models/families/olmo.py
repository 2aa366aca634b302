"""OLMo 2, and OLMo 3, which adds sliding windows to it."""

from seedspec_engine.models.families.llama import Llama
from seedspec_engine.program.ops import Op


class Olmo2(Llama):
    """Llama with norms on each block's output, and on all heads' queries or keys at once."""

    def layer(self, x: Op, index: int) -> Op:
        at = f"model.layers.{index}"
        x = x + self.norm(self.attention(x, index), f"{at}.post_attention_layernorm")
        return x + self.norm(self.mlp(x, index), f"{at}.post_feedforward_layernorm")

    def qk_norm(self, x: Op, module: str) -> Op:
        return self.norm(x, module)


class Olmo3(Olmo2):
    has_windows = True
