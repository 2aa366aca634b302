"""Small models whose layers have sliding windows."""

from tests.support import models

WINDOW = 21
POISON = 9  # a token whose keys and values are NaN, and which is never picked


def windowed(pattern, **config):
    """`pattern` has an S for each layer with a window, and an F for each without."""
    kinds = [{"S": "sliding_attention", "F": "full_attention"}[kind] for kind in pattern]
    layers = {"num_hidden_layers": len(kinds), "layer_types": kinds, "sliding_window": WINDOW}
    model = models.without_eos(models.llama("ministral", **layers, **config))
    model.lm_head.weight[POISON] = 0
    model.model.embed_tokens.weight[POISON] = float("nan")
    return model
