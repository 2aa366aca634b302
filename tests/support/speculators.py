"""MLP speculators in IBM's format. The module here shares no code with the engine's."""

import json
import math
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from tests.support.models import LLAMA
from tests.support.tokenizers import VOCAB_SIZE


def rms(x):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


class Speculator(nn.Module):
    def __init__(self, **config):
        super().__init__()
        usual = {"vocab_size": VOCAB_SIZE, "emb_dim": LLAMA["hidden_size"], "inner_dim": 100}
        self.config = config = {"model_type": "mlp_speculator", **usual, "n_predict": 4, **config}
        vocab, hidden, stages = config["vocab_size"], config["emb_dim"], config["n_predict"]
        self.inner = inner = config["inner_dim"] or hidden
        self.tied = config.get("tie_weights", False)
        tables, projections = (1, 2) if self.tied else (stages, stages)
        self.emb = nn.ModuleList(nn.Embedding(vocab, inner) for _ in range(tables))
        self.proj = nn.ModuleList(
            nn.Linear(inner if index else hidden, inner, bias=False) for index in range(projections)
        )
        self.ln = nn.ModuleList(nn.LayerNorm(inner) for _ in range(tables))  # for its parameters
        self.head = nn.ModuleList(nn.Linear(inner, vocab, bias=False) for _ in range(tables))
        generator = torch.Generator().manual_seed(0)
        for name, weight in self.named_parameters():
            is_gain = name.startswith("ln") and name.endswith("weight")
            weight.data.normal_(float(is_gain), 0.2, generator=generator)

    def forward(self, state, tokens):
        """[rows, hidden] and each stage's token, [rows, stages], to [rows, stages, vocabulary]."""
        a = 0.5 ** (0.5 / self.config["n_predict"])
        b = math.sqrt((1 - a * a) * self.inner / 2)
        if self.config.get("scale_input"):
            state = rms(state) / math.sqrt(2)
        logits = []
        for stage, token in enumerate(tokens.T):
            own, projection = (0, min(stage, 1)) if self.tied else (stage, stage)
            mixed = a * self.proj[projection](state) + b * self.emb[own](token)
            state = nn.functional.gelu(rms(mixed) * self.ln[own].weight + self.ln[own].bias)
            logits.append(self.head[own](state))
        return torch.stack(logits, dim=1)

    def save(self, folder, dtype=torch.float16, prefix=""):
        Path(folder).mkdir(exist_ok=True)
        (Path(folder) / "config.json").write_text(json.dumps(self.config))
        tensors = {prefix + name: weight.to(dtype) for name, weight in self.state_dict().items()}
        save_file(tensors, Path(folder) / "model.safetensors")
        return str(folder)


def hidden_states(target, tokens):
    """By transformers: row i is the head's input that produces token i + 1."""
    with torch.no_grad():
        return target.model(torch.tensor([tokens])).last_hidden_state[0].float()


def trained(target, replies, steps=150, **config):
    """On the target's `replies`, each a pair of a prompt's ids and the ids that followed."""
    speculator = Speculator(**config)
    span = speculator.config["n_predict"] + 1
    states, windows = [], []
    for prompt, reply in replies:
        windows.append(torch.tensor(reply).unfold(0, span, 1))
        states.append(
            hidden_states(target, [*prompt, *reply])[len(prompt) - 1 :][: len(windows[-1])]
        )
    states, windows = torch.cat(states), torch.cat(windows)
    optimizer = torch.optim.Adam(speculator.parameters(), lr=0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        logits = speculator(states, windows[:, :-1])
        nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()).backward()
        optimizer.step()
    return speculator


def constant(folder, probabilities, size):
    """For a `models.bigram` of that size. Every stage has the distribution {token: probability}."""
    speculator = Speculator(vocab_size=size, emb_dim=size, inner_dim=1).requires_grad_(False)
    for norm, head in zip(speculator.ln, speculator.head, strict=True):
        norm.weight.fill_(0)
        norm.bias.fill_(10)  # which GELU leaves as it is
        head.weight.fill_(-20)
        for token, probability in probabilities.items():
            head.weight[token] = math.log(probability) / 10
    return speculator.save(folder, torch.float32)
