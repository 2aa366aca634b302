"""The gateway's time and memory for a job of the usual size, and of ten times that.

python -m benchmarks.growth_replies

Time is the gateway's CPU time, and memory is its peak resident size less what it had before. It
exits with 1 if either grows more than half again as fast as the job.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

import typer

from benchmarks.watched import Bench, Gateway, read_to_end
from seedspec import AsyncClient

_MOST_GROWTH = 15
_NOISE_SECONDS, _NOISE_MB = 0.05, 2.0  # a smaller figure counts as this much
_SCORED: dict[str, Any] = {"n": 8, "logprobs": 20, "ignore_eos": True, "seed": 0}
_STREAM: dict[str, Any] = {"max_tokens": 50, "ignore_eos": True, "seed": 0}
_RUNNER = asyncio.Runner()  # grpc.aio wants one event loop in a process


def reply_over_http(gateway: Gateway, tokens: int, stream: bool = False) -> None:
    gateway.post({"prompt": [7], "max_tokens": tokens, "stream": stream, **_SCORED})


def reply_over_grpc(gateway: Gateway, tokens: int) -> None:
    gateway.client.generate_many([[7]], max_tokens=tokens, **_SCORED)


def echo_over_http(gateway: Gateway, tokens: int) -> None:
    gateway.post({"prompt": [7] * tokens, "max_tokens": 0, "echo": True, **_SCORED})


def streams_over_http(gateway: Gateway, count: int) -> None:
    for response in [
        gateway.open({"prompt": [7], "stream": True, **_STREAM}) for _ in range(count)
    ]:
        read_to_end(response)


def streams_over_grpc(gateway: Gateway, count: int) -> None:
    async def read(client: AsyncClient) -> None:
        async for _ in client.stream([7], **_STREAM):
            pass

    async def read_all() -> None:
        async with AsyncClient(gateway.address) as client:
            await asyncio.gather(*(read(client) for _ in range(count)))

    _RUNNER.run(read_all())


JOBS: list[tuple[str, int, Callable[[Gateway, int], None]]] = [
    ("Tokens in 8 replies with 20 logprobs, HTTP", 400, reply_over_http),
    ("The same, streamed", 400, partial(reply_over_http, stream=True)),
    ("The same, whole over gRPC", 400, reply_over_grpc),
    ("The same, as echoed prompts over HTTP", 400, echo_over_http),
    ("Streams of 50 tokens, HTTP", 90, streams_over_http),
    ("The same, gRPC", 90, streams_over_grpc),
]


def measure(bench: Bench, job: Callable[[Gateway, int], None], size: int) -> tuple[float, float]:
    with bench.gateway() as gateway:
        job(gateway, 2)  # what is loaded on first use is no part of it
        seconds, megabytes = gateway.cpu_seconds, gateway.peak_mb
        job(gateway, size)
        return gateway.cpu_seconds - seconds, gateway.peak_mb - megabytes


def main() -> None:
    has_missed = False
    print("| Job | Size | CPU s | MB | Size | CPU s | MB | |\n" + "|---" * 8 + "|")
    with Bench() as bench, _RUNNER:
        for name, size, job in JOBS:
            usual, large = measure(bench, job, size), measure(bench, job, 10 * size)
            floors = zip(usual, (_NOISE_SECONDS, _NOISE_MB), large, strict=True)
            is_linear = all(it <= _MOST_GROWTH * max(was, noise) for was, noise, it in floors)
            has_missed |= not is_linear
            cells = [
                f"{n} | {s:.2f} | {mb:.0f}" for n, (s, mb) in ((size, usual), (10 * size, large))
            ]
            print("|", " | ".join([name, *cells, "ok" if is_linear else "MISS"]), "|", flush=True)
    raise typer.Exit(has_missed)


if __name__ == "__main__":
    typer.run(main)
