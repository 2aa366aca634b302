"""One greedy stream: transformers' `generate`, seedspec with no drafter, and seedspec with one.

python -m benchmarks.speed QUESTIONS.jsonl

The file is Spec-Bench's. The three take turns on each prompt, so that noise hits them alike.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import typer
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.generation.streamers import BaseStreamer

from seedspec import Client
from seedspec_cli.bench.prompts import read_prompts
from seedspec_cli.launcher import Launcher
from seedspec_cli.options import DEFAULT_DRAFT, DEFAULT_MODEL
from seedspec_cli.stack import Stack
from seedspec_engine.host import default_threads


@dataclass(frozen=True)
class Timing:
    first_token_seconds: float
    later_tokens: int
    later_seconds: float


class _Clock(BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []  # of the prompt, then of each token

    def put(self, value: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def time_transformers(model: Any, prompt: list[int], max_tokens: int) -> Timing:
    clock, ids = _Clock(), torch.tensor([prompt])
    mask = torch.ones_like(ids)
    model.generate(
        ids, attention_mask=mask, max_new_tokens=max_tokens, do_sample=False, streamer=clock
    )
    start, first, *later = clock.times
    return Timing(first - start, len(later), clock.times[-1] - first)


def time_seedspec(client: Client, prompt: list[int], max_tokens: int) -> Timing:
    start = time.perf_counter()
    pieces = client.stream(prompt, temperature=0, max_tokens=max_tokens, cache_salt=str(start))
    next(pieces)
    first = time.perf_counter()
    later = sum(len(piece.token_ids) for piece in pieces)
    return Timing(first - start, later, time.perf_counter() - first)


def decode_rate(timings: list[Timing]) -> float:
    return sum(t.later_tokens for t in timings) / sum(t.later_seconds for t in timings)


def overall_rate(timings: list[Timing]) -> float:
    seconds = sum(t.first_token_seconds + t.later_seconds for t in timings)
    return sum(t.later_tokens + 1 for t in timings) / seconds


def _row(rates: Iterable[float]) -> list[str]:
    theirs, plain, drafted = rates
    figures = [f"{rate:.1f}" for rate in (theirs, plain, drafted)]
    return [*figures, f"{plain / theirs:.2f}", f"{drafted / plain:.2f}"]


def main(
    questions: Path,
    model: str = DEFAULT_MODEL,
    draft: str = DEFAULT_DRAFT,
    per_task: int = 2,
    max_tokens: int = 128,
) -> None:
    threads = default_threads()
    torch.set_num_threads(threads)
    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    theirs = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    with Launcher() as launcher:
        stack = Stack(launcher, model, draft)
        runners: list[Callable[[list[int], int], Timing]] = [partial(time_transformers, theirs)]
        runners += [partial(time_seedspec, stack.client(drafted)) for drafted in (False, True)]
        for warm_up in runners:
            warm_up([100] * 8, 8)

        table = Table("tokens/s", "transformers", "plain", "drafted", "plain ÷ tr.", "dr. ÷ plain")
        everything: list[list[Timing]] = []
        for task, prompts in groupby(read_prompts(questions, per_task), lambda each: each.task):
            texts = [prompt.text for prompt in prompts]
            for text in texts:
                chat = [{"role": "user", "content": text}]
                ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
                everything.append([run(ids, max_tokens) for run in runners])
            by_runner = zip(*everything[-len(texts) :], strict=True)
            table.add_row(task, *_row(decode_rate(list(each)) for each in by_runner))
    for name, rate in [("all", decode_rate), ("all, with prefill", overall_rate)]:
        table.add_row(name, *_row(rate(list(each)) for each in zip(*everything, strict=True)))
    Console(width=100).print(table, f"{threads} threads")


if __name__ == "__main__":
    typer.run(main)
