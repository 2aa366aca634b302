"""Sends the requests of one row of `benchmarks.limits`, and judges their answers."""

import re
import socket
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import grpc

from benchmarks.watched import (
    COMPLETIONS,
    Gateway,
    RefusedError,
    compact,
)
from seedspec import RequestError
from seedspec.v1 import generation_pb2 as pb

GENERATE = "/seedspec.v1.GenerationService/Generate"
SHORT: dict[str, Any] = {"prompt": [7], "max_tokens": 1}
ENDLESS: dict[str, Any] = {"ignore_eos": True, "seed": 0}


@dataclass
class Trial:
    """Sends one row's requests, and keeps its times and misses."""

    gateway: Gateway
    slowest_reply: float = 0.0
    slowest_refusal: float = 0.0
    misses: list[str] = field(default_factory=list)

    def answered(self, *sends: Callable[[], object]) -> None:
        """Runs them at once. None may fail."""
        start = time.perf_counter()
        with ThreadPoolExecutor(len(sends)) as pool:
            for sent in [pool.submit(send) for send in sends]:
                sent.result()
        self.slowest_reply = max(self.slowest_reply, time.perf_counter() - start)

    def refused(self, send: Callable[[], object], words: str, seconds: float = 2.0) -> None:
        start, refusal = time.perf_counter(), "a reply"
        try:
            send()
        except (RefusedError, RequestError, grpc.RpcError) as error:
            refusal = str(error)
        self.note_refusal(refusal, words, time.perf_counter() - start, seconds)

    def note_refusal(self, refusal: str, words: str, took: float, seconds: float = 2.0) -> None:
        self.expect(re.search(words, refusal), f"{words!r} is not in {refusal[:200]!r}")
        self.slowest_refusal = max(self.slowest_refusal, took)
        if took > seconds:
            self.misses.append(f"{words!r} took {took:.1f} s")

    def http(self, path: str = COMPLETIONS, /, **body: Any) -> Callable[[], None]:
        """Returns a function that sends a request. It is encoded now, outside of any timing."""
        usual = SHORT if path == COMPLETIONS else {"max_tokens": 1}
        return partial(self.gateway.post, compact({**usual, **body}), path)

    def grpc(self, prompts: Iterable[Any] = ([7],), **parameters: Any) -> Callable[[], object]:
        """As `http`. The response is not parsed, which may take longer than making it."""
        encoded = [
            {"text": it} if isinstance(it, str) else {"token_ids": {"ids": it}} for it in prompts
        ]
        request = pb.GenerateRequest(prompts=encoded, parameters={"max_tokens": 1, **parameters})  # type: ignore[arg-type]
        return partial(self.send_over_grpc, request.SerializeToString())

    def send_over_grpc(self, request: bytes) -> None:
        options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(self.gateway.address, options) as channel:
            generate: Any = channel.unary_unary(GENERATE)
            generate(request)

    def both(self, under: dict[str, Any], past: dict[str, Any], words: str) -> None:
        """Tries two sets of parameters on both fronts. `prompt` is a list of prompts."""
        for front in (self.http, lambda prompt=([7],), **rest: self.grpc(prompt, **rest)):
            self.answered(front(**under))
            self.refused(front(**past), words)

    def connect(self, data: bytes = b"", to_grpc: bool = False) -> socket.socket:
        host, _, port = (self.gateway.address if to_grpc else self.gateway.url[7:]).partition(":")
        connection = socket.create_connection((host, int(port)), timeout=70)
        with suppress(ConnectionError):
            connection.sendall(data)
        return connection

    def expect(self, condition: object, miss: str) -> None:
        if not condition:
            self.misses.append(miss)

    @contextmanager
    def holding(self, count: int, **body: Any) -> Iterator[None]:
        """Keeps so many streams running."""
        with ExitStack() as streams:
            for _ in range(count):
                streams.enter_context(self.gateway.open({"stream": True, **ENDLESS, **body}))
            yield

    def wait_until_quiet(self) -> None:
        """Waits until the verifier runs nothing but the bystander's stream."""
        while True:
            time.sleep(0.3)
            with urllib.request.urlopen(f"{self.gateway.url}/metrics") as metrics:
                held = re.findall(rb"(?m)^seedspec_worker_sequences.* (.+)$", metrics.read())
            if float(held[0]) <= 1:
                return
