"""What tracing every request costs, with a collector that listens and with one that is dead.

python -m benchmarks.tracing QUESTIONS.jsonl --collector http://127.0.0.1:4317

Three servers take turns on each prompt. Drafts have a fixed length, so all do the same work.
"""

import os
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import typer

from seedspec import Client, Message
from seedspec_cli.bench.prompts import read_prompts
from seedspec_cli.launcher import Child, Launcher
from seedspec_cli.options import DEFAULT_DRAFT, DEFAULT_MODEL

_ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"


def start(launcher: Launcher, model: str, draft: str, collector: str) -> Child:
    os.environ[_ENDPOINT] = collector
    worker = {"port": 0, "kv_cache_tokens": 8192, "no_prefix_cache": True}
    workers = (
        launcher.start("verify", model=model, **worker),
        launcher.start("draft", draft=draft, **worker),
    )
    verifier, drafter = map(launcher.address_of, workers)
    flags = {"num_draft_tokens": 3, "grpc_port": 0, "http_port": 0}
    return launcher.start("gateway", model=model, verifier=verifier, drafter=drafter, **flags)


def seconds(client: Client, texts: list[str], max_tokens: int) -> float:
    generate = partial(client.generate, temperature=0, max_tokens=max_tokens)
    began = time.perf_counter()
    with ThreadPoolExecutor(len(texts)) as pool:
        list(pool.map(generate, ([Message(role="user", content=text)] for text in texts)))
    return time.perf_counter() - began


def main(
    questions: Path,
    collector: str = "http://127.0.0.1:4317",
    model: str = DEFAULT_MODEL,
    draft: str = DEFAULT_DRAFT,
    turns: int = 30,
    streams: int = 1,
    max_tokens: int = 32,
) -> None:
    texts = sorted((prompt.text for prompt in read_prompts(questions, None)), key=len)
    with Launcher() as launcher, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        collectors = {
            "off": "",
            "on": collector,
            "dead": f"http://127.0.0.1:{deaf.getsockname()[1]}",
        }
        clients = {
            name: Client(launcher.address_of(start(launcher, model, draft, address)))
            for name, address in collectors.items()
        }
        times: dict[str, list[float]] = {name: [] for name in clients}
        for turn in range(turns + 1):  # the first warms up
            order = [*clients][turn % 3 :] + [*clients][: turn % 3]
            for name in order:
                times[name].append(seconds(clients[name], texts[turn:][:streams], max_tokens))
    for name in ("on", "dead"):
        ratios = [off / own for off, own in zip(times["off"][1:], times[name][1:], strict=True)]
        error = statistics.stdev(ratios) / len(ratios) ** 0.5
        print(f"{name}: {statistics.geometric_mean(ratios):.3f} ± {error:.3f} of the throughput")


if __name__ == "__main__":
    typer.run(main)
