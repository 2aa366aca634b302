"""Small checkpoints: random ones, and ones whose output can be worked out by hand.

A function that takes a folder writes a model there, and returns its name. `text` goes to
`tokenizers.save`.
"""

import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

from tests.support import tokenizers
from tests.support.tokenizers import BOS, EOS, VOCAB_SIZE

# No size is a multiple of a vector's width, so that every kernel runs its tail.
LLAMA = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 512,
}
GPT2 = {"vocab_size": VOCAB_SIZE, "n_embd": 60, "n_head": 3, "n_layer": 2, "n_positions": 512}
LONG = 20_000  # tokens: no test lets a reply of this length finish
_SPECIAL_IDS = {"bos_token_id": BOS, "eos_token_id": EOS}


def llama(model_type="llama", **config):
    config = AutoConfig.for_model(model_type, **{**LLAMA, **_SPECIAL_IDS, **config})
    return _randomize(AutoModelForCausalLM.from_config(config, experts_implementation="eager"))


def mistral(**config):
    return llama("mistral", **{"sliding_window": 21, **config})


def qwen2(**config):
    return llama("qwen2", **config)


def qwen3(**config):
    """Its second layer has a window."""
    window = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
    return llama("qwen3", **{**window, **config})


def gpt2(**config):
    return _randomize(GPT2LMHeadModel(GPT2Config(**{**GPT2, **_SPECIAL_IDS, **config})))


def _randomize(model):
    """Far larger than transformers' initial weights, which give flat logits and attention."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.requires_grad_(False).named_parameters():
        is_gain = weight.dim() == 1 and name.endswith("weight")
        weight.normal_(1.0 if is_gain else 0.0, 0.2, generator=generator)
    return model.eval()


def without_eos(model):
    """EOS's logit is always 0, far below the best of the others, so replies run to their caps."""
    model.lm_head.weight[EOS] = 0
    model.lm_head.weight *= 2
    return model


def blurred(model, amount=0.008):
    """A drafter for the model as it was: right more often than not, but not always."""
    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        weight += amount * torch.randn(weight.shape, generator=generator)
    return model


def save(model, folder, dtype=torch.bfloat16, max_shard_size="1GB", **text):
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    tokenizers.save(folder, **text)
    return str(folder)


def edit_config(model, **changes):
    path = Path(model) / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def bigram(folder, logits, context=256, **text):
    """After token i, the logits are `logits[i]`, to within fp32 rounding."""
    size = len(logits)
    model = llama(
        vocab_size=size,
        hidden_size=size,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        max_position_embeddings=context,
        rms_norm_eps=0.0,
    )
    layer = model.model.layers[0]
    layer.self_attn.o_proj.weight.zero_()
    layer.mlp.down_proj.weight.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(size))
    model.model.norm.weight.fill_(size**-0.5)
    model.lm_head.weight.copy_(logits.T)
    return save(model, folder, torch.float32, **text)


def bigram_logits(transitions, size=VOCAB_SIZE):
    """From {token: {next token: probability}}. After any other token comes EOS."""
    logits = torch.full((size, size), -200.0)
    for token in range(size):
        for following, probability in transitions.get(token, {EOS: 1.0}).items():
            logits[token, following] = torch.tensor(probability).log()
    return logits


def scripted(folder, script, context=128, **text):
    """Whatever the prompt, the token at position p is all but surely `script[p - 1]`, and then
    EOS. So a prompt of one token gets the script as its reply.
    """
    size = text.get("tokenizer", tokenizers.TOKENIZER).get_vocab_size()
    model = gpt2(
        vocab_size=size,
        n_embd=context,
        n_positions=context,
        n_head=1,
        n_layer=1,
        tie_word_embeddings=False,
    )
    for weight in model.parameters():
        weight.zero_()
    model.transformer.wpe.weight.copy_(torch.eye(context))
    model.transformer.ln_f.weight.fill_(context**-0.5)
    model.transformer.ln_f.bias.fill_(1 / context)  # puts back the mean that the norm takes
    for position, token in enumerate([*script, *[EOS] * (context - len(script))]):
        model.lm_head.weight[token, position] = 50.0
    return save(model, folder, torch.float32, **text)
