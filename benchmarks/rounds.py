"""Where a round's time goes, and how near plain decoding comes to the memory's bandwidth.

python -m benchmarks.rounds QUESTIONS.jsonl
"""

import statistics
import time
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

import grpc
import psutil
import typer

from benchmarks.bandwidth import Probe
from seedspec.model.files import ModelFiles
from seedspec.v1 import draft_pb2, draft_pb2_grpc, verify_pb2, verify_pb2_grpc
from seedspec_cli.bench.figures import decode_rate
from seedspec_cli.bench.prompts import BenchPrompt, read_prompts
from seedspec_cli.bench.timing import time_request
from seedspec_cli.launcher import Launcher
from seedspec_cli.openai_server import Server
from seedspec_cli.options import DEFAULT_DRAFT, DEFAULT_MODEL
from seedspec_cli.parallel import in_order
from seedspec_cli.stack import Stack
from seedspec_engine.host import default_threads
from seedspec_engine.models import open_model


class Clocked:
    """A gateway that drafts, and one that doesn't."""

    def __init__(self, stack: Stack) -> None:
        verifier, drafter = map(
            grpc.insecure_channel, (stack.verifier_address, stack.drafter_address)
        )
        self._verifier = verify_pb2_grpc.VerifyServiceStub(verifier)
        self._drafter = draft_pb2_grpc.DraftServiceStub(drafter)
        fronts = stack.gateway(drafted=False), stack.gateway()
        self.plain, self.drafted = (Server(front.url) for front in fronts)
        self._gateway = psutil.Process(fronts[1].process.pid)

    def clocks(self) -> list[float]:
        """Returns the time, that of each model's steps, and the drafting gateway's CPU time."""
        verifier = self._verifier.Handshake(verify_pb2.VerifyServiceHandshakeRequest()).info
        drafter = self._drafter.Handshake(draft_pb2.DraftServiceHandshakeRequest()).info
        steps = [verifier.load.model_seconds, drafter.load.model_seconds]
        return [time.perf_counter(), *steps, sum(self._gateway.cpu_times()[:2])]


def shares(
    stack: Clocked, prompts: Sequence[BenchPrompt], streams: int, tokens: int
) -> list[float]:
    """Measures the shares of the time that go to each model and to the gateway.

    The prompts are cached first, or long rounds of prefill would hide the overhead.
    """
    settings = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    asked = list(islice(cycle(prompts), streams))
    for prompt in set(asked):
        time_request(stack.drafted, prompt, {**settings, "max_tokens": 4}, cold=False)
    before = stack.clocks()
    list(in_order(lambda it: time_request(stack.drafted, it, settings, cold=False), asked, streams))
    wall, verifying, drafting, cpu = (b - a for a, b in zip(before, stack.clocks(), strict=True))
    return [100 * part / wall for part in (verifying, drafting, wall - verifying - drafting, cpu)]


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def main(
    questions: Path,
    model: str = DEFAULT_MODEL,
    draft: str = DEFAULT_DRAFT,
    repeats: int = 3,
    max_tokens: int = 96,
) -> None:
    prompts = read_prompts(questions, per_task=2)
    probe = Probe(default_threads())
    weight_bytes = open_model(ModelFiles.locate(model), vocab_size=1).active_bytes
    with Launcher() as launcher:
        stack = Clocked(Stack(launcher, model, draft))
        turns, settings = [], {"max_tokens": max_tokens, "temperature": 0}
        for prompt in prompts:
            bandwidth = probe.bytes_per_second()
            if rate := decode_rate([time_request(stack.plain, prompt, settings, cold=True)]):
                turns.append((bandwidth / 1e9, rate, 100 * rate * weight_bytes / bandwidth))
        names = ["bandwidth, GB/s", "plain decoding, tokens/s", "weights read, % of bandwidth"]
        for name, values in zip(names, zip(*turns, strict=True), strict=True):
            print(f"{name}: {spread(values)}")

        names = ["target's steps", "drafter's steps", "all else", "gateway's CPU time"]
        for streams in (1, 32):
            runs = [shares(stack, prompts[turn:], streams, max_tokens) for turn in range(repeats)]
            for name, values in zip(names, zip(*runs, strict=True), strict=True):
                print(f"{streams} streams, {name}, % of the time: {spread(values)}")


if __name__ == "__main__":
    typer.run(main)
