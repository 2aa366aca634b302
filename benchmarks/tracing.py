"""What tracing every request costs.

python -m benchmarks.tracing QUESTIONS.jsonl --collector http://127.0.0.1:4317

Two gateways, of which one traces, take turns on each prompt. They share their workers, which make
spans only for traced requests: two copies of a model may differ in speed by more than tracing
costs. Drafts have a fixed length, so both do the same work.
"""

import os
import statistics
import time
from pathlib import Path

import typer

from seedspec import Client, Message
from seedspec_cli.bench.prompts import read_prompts
from seedspec_cli.launcher import Launcher
from seedspec_cli.options import DEFAULT_DRAFT, DEFAULT_MODEL
from seedspec_cli.stack import Stack

_ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"


def seconds(client: Client, text: str, max_tokens: int) -> float:
    start = time.perf_counter()
    client.generate([Message(role="user", content=text)], temperature=0, max_tokens=max_tokens)
    return time.perf_counter() - start


def main(
    questions: Path,
    collector: str = "http://127.0.0.1:4317",
    model: str = DEFAULT_MODEL,
    draft: str = DEFAULT_DRAFT,
    turns: int = 40,
    max_tokens: int = 32,
) -> None:
    texts = sorted((prompt.text for prompt in read_prompts(questions, None)), key=len)
    os.environ["OTEL_BSP_SCHEDULE_DELAY"] = "500"  # so that spans leave in their own turn
    os.environ[_ENDPOINT] = collector
    with Launcher() as launcher:
        stack = Stack(launcher, model, draft, no_prefix_cache=True)
        traced = stack.client(num_draft_tokens=3)
        del os.environ[_ENDPOINT]
        plain = stack.client(num_draft_tokens=3)

        ratios = []
        for turn, text in enumerate(texts[: turns + 1]):
            order = (traced, plain) if turn % 2 else (plain, traced)
            taken = {client: seconds(client, text, max_tokens) for client in order}
            ratios.append(taken[plain] / taken[traced])
    del ratios[0]  # it warmed up
    mean, error = statistics.geometric_mean(ratios), statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"traced, it has {mean:.3f} ± {error:.3f} of the throughput")


if __name__ == "__main__":
    typer.run(main)
