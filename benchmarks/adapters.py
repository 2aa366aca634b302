"""What an adapter on every matrix costs: its speed as a share of the base's, with no drafter.

python -m benchmarks.adapters [--rank 16] [--quantize int8]

One server has the base and the adapters. They take turns, so that noise hits them alike.
"""

import json
import statistics
import tempfile
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import typer
from safetensors.torch import save_file

from seedspec import Client
from seedspec.model.files import ADAPTER_CONFIG, ModelFiles
from seedspec_cli.launcher import Launcher
from seedspec_cli.options import DEFAULT_MODEL
from seedspec_cli.stack import Stack
from seedspec_engine.models import open_model
from seedspec_engine.program.ops import Linear

_SHORT_PROMPT = 8  # tokens


def write_adapter(folder: Path, model: str, rank: int, seed: int) -> None:
    """Writes a random fp32 adapter on every linear layer but the head, as PEFT's `all-linear`."""
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    tensors, targets = {}, set()
    for op in open_model(ModelFiles.locate(model), vocab_size=1).body.of_kind(Linear):
        for name, outputs in (module for module in op.weight.modules if module.name):
            prefix = f"base_model.model.{name}"
            tensors[f"{prefix}.lora_A.weight"] = 0.01 * normal(rank, op.weight.inputs)
            tensors[f"{prefix}.lora_B.weight"] = 0.01 * normal(outputs, rank)
            targets.add(name.rpartition(".")[2])
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": sorted(targets)}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config))


def token_times(client: Client, model: str | None, prompt_tokens: int, tokens: int) -> list[float]:
    """Returns when each token of a reply came. No part of its prompt is cached."""
    pieces = client.stream(
        list(range(100, 100 + prompt_tokens)),
        model=model,
        temperature=0,
        max_tokens=tokens,
        ignore_eos=True,
        cache_salt=uuid.uuid4().hex,
    )
    return [time.perf_counter() for piece in pieces for _ in piece.token_ids]


def decode_rate(client: Client, models: Sequence[str | None], tokens: int) -> float:
    """Returns the tokens a second of a stream for each model, while all of them are decoding."""
    with ThreadPoolExecutor(len(models)) as pool:
        streams = list(pool.map(lambda it: token_times(client, it, _SHORT_PROMPT, tokens), models))
    began, ended = max(times[0] for times in streams), min(times[-1] for times in streams)
    # Only the last to begin is timed, so that the span is a whole number of steps.
    own = [it for it in max(streams) if it <= ended]
    return len(models) * (len(own) - 1) / (own[-1] - began)


def prefill_rate(client: Client, models: Sequence[str | None], tokens: int) -> float:
    (model,), began = models, time.perf_counter()
    return tokens / (token_times(client, model, tokens, 1)[0] - began)


def main(
    model: str = DEFAULT_MODEL,
    quantize: str = "none",
    rank: int = 16,
    max_tokens: int = 24,
    prompt_tokens: int = 256,
    repeats: int = 7,
) -> None:
    names = [f"adapter-{index}" for index in range(4)]
    with tempfile.TemporaryDirectory() as root, Launcher() as launcher:
        for seed, name in enumerate(names):
            write_adapter(Path(root, name), model, rank, seed)
        stack = Stack(launcher, model, None, quantize=quantize, allow_updates=root)
        client = stack.client(allow_updates=root)
        for name in names:
            client.load_adapter(name, f"{root}/{name}")
        decode_rate(client, [None, *names], 8)  # to warm up

        print("| Tokens/s | Base | Adapted | Adapted ÷ base | Lowest | Highest |")
        print("|---" * 6 + "|")
        for title, rate, adapted, tokens in [
            ("One stream", decode_rate, names[:1], max_tokens),
            ("Eight streams, four adapters", decode_rate, names * 2, max_tokens),
            (f"Prefill of {prompt_tokens} tokens", prefill_rate, names[:1], prompt_tokens),
        ]:
            sides: list[Sequence[str | None]] = [[None] * len(adapted), adapted]
            turns = [[rate(client, side, tokens) for side in sides] for _ in range(repeats)]
            ratios = [ours / base for base, ours in turns]
            cells = [f"{statistics.median(side):.1f}" for side in zip(*turns, strict=True)]
            cells += [f"{it:.3f}" for it in (statistics.median(ratios), min(ratios), max(ratios))]
            print(f"| {title} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    typer.run(main)
