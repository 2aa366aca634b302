"""A gateway in a process of its own, on a model that costs nothing, and a bystander to watch it.

It imports torch only to write the model, so that the bystander's process starts quickly.
"""

import json
import multiprocessing
import re
import resource
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from itertools import islice, product
from multiprocessing.connection import Connection
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import psutil
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from seedspec import Client
from seedspec_cli.launcher import Launcher
from seedspec_cli.retrying import retry_while_full

CONTEXT = 1 << 16
LONGEST_TOKEN = 511  # it has 128 bytes
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
_BYSTANDER: dict[str, Any] = {"seed": 1, "max_tokens": 300, "logprobs": 0, "ignore_eos": True}


def _write_model(folder: Path) -> str:
    """Writes the model of `benchmarks.host`, with a tokenizer of 512 tokens that reads any text."""
    from benchmarks.host import write_model

    model = write_model(folder)
    pairs = list(islice(product(ascii_lowercase, ascii_lowercase), 252))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = ["<pad>", "<s>", "</s>", *alphabet, *map("".join, pairs), "-" * 128]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, pairs))
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    settings = {"eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return model


class RefusedError(Exception):
    """An HTTP request got an error."""


@dataclass(frozen=True)
class Gateway:
    address: str
    url: str
    process: psutil.Process
    client: Client

    @property
    def peak_mb(self) -> float:
        """Its highest resident size so far, which Linux keeps, so that no peak is missed."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024 / 1e6

    @property
    def cpu_seconds(self) -> float:
        return float(sum(self.process.cpu_times()[:2]))

    def open(self, body: dict[str, Any] | bytes, path: str = COMPLETIONS) -> HTTPResponse:
        """Sends a request, and returns its response unread. Raises RefusedError unless it is OK."""
        connection = HTTPConnection(self.url.removeprefix("http://"), timeout=600)
        connection.request("POST", path, body if isinstance(body, bytes) else compact(body))
        response = connection.getresponse()
        if connection.sock:
            connection.sock.close()  # it closes with the response
        if response.status != 200:
            with response:
                raise RefusedError(f"{response.status} {json.load(response)['error']['message']}")
        return response

    def post(self, body: dict[str, Any] | bytes, path: str = COMPLETIONS) -> None:
        read_to_end(self.open(body, path))


def compact(body: dict[str, Any]) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()


def read_to_end(response: HTTPResponse) -> None:
    """Reads a response, whole or streamed. Raises RefusedError if it does not end as it should."""
    tail = b""
    with response:
        while more := response.read(1 << 20):
            tail = (tail + more)[-400:]
    if not (tail.endswith(b"data: [DONE]\n\n") or b'"total_tokens"' in tail):
        raise RefusedError(tail.rpartition(b'"message":"')[2].partition(b'"')[0].decode())


class Bench(ExitStack):
    """One verifier, and a fresh gateway for each measurement, so that each has its own peak."""

    def __init__(self) -> None:
        super().__init__()
        self._model = _write_model(Path(self.enter_context(tempfile.TemporaryDirectory())))
        launcher = self.enter_context(Launcher())
        flags = {"port": 0, "threads": 1, "device": "cpu", "kv_cache_tokens": 1 << 21}
        self._verifier = launcher.address_of(launcher.start("verify", model=self._model, **flags))

    @contextmanager
    def gateway(self, open_files: int | None = None) -> Iterator[Gateway]:
        flags = {"grpc_port": 0, "http_port": 0, "no_request_log": True}
        flags["prefill_chunk_tokens"] = 2048  # as on a GPU
        with Launcher() as launcher:
            child = launcher.start("gateway", model=self._model, verifier=self._verifier, **flags)
            if open_files:  # it is still importing
                resource.prlimit(child.process.pid, resource.RLIMIT_NOFILE, (open_files,) * 2)
            with Client(address := launcher.address_of(child)) as client:
                yield Gateway(address, child.url, psutil.Process(child.process.pid), client)


@dataclass
class Sighting:
    slowest_health: float = 0.0  # seconds
    num_tokens: int = 0
    fault: str = ""


class Bystander:
    """Streams one seeded request again and again, and polls /health.

    It has its own process, so that the benchmark's work is not counted in its timings.
    """

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        context.Process(target=_stand_by, args=(theirs,), daemon=True).start()

    @contextmanager
    def watching(self, gateway: Gateway) -> Iterator[Sighting]:
        """Gives what it saw, which is filled in on leaving."""
        self._pipe.send((gateway.address, gateway.url))
        self._pipe.recv()
        seen = Sighting()
        try:
            yield seen
        finally:
            self._pipe.send(None)
            vars(seen).update(vars(self._pipe.recv()))


def _stand_by(pipe: Connection) -> None:
    reference: list[Any] = []
    while True:
        try:
            address, url = pipe.recv()
        except EOFError:  # the benchmark has ended
            return
        seen, done = Sighting(), threading.Event()
        with Client(address) as client, ThreadPoolExecutor(2) as pool:
            reference = reference or list(client.generate([7], **_BYSTANDER).logprobs)
            client.model()  # it has its connection before the port is crowded
            jobs = [
                pool.submit(_stream, client, reference, seen, done),
                pool.submit(_poll, url, seen, done),
            ]
            pipe.send(None)
            pipe.recv()
            done.set()
        seen.fault = next((repr(it.exception()) for it in jobs if it.exception()), "")
        pipe.send(seen)


def _stream(client: Client, reference: list[Any], seen: Sighting, done: threading.Event) -> None:
    def once() -> None:
        got: list[Any] = []
        with closing(client.stream([7], **_BYSTANDER)) as pieces:
            for piece in pieces:
                got += piece.logprobs
        if got != reference:
            raise ValueError("its bits changed")
        seen.num_tokens += len(got)

    retry_while_full(once)
    while not done.wait(0.1):
        retry_while_full(once)


def _poll(url: str, seen: Sighting, done: threading.Event) -> None:
    while not done.wait(0.05):
        start = time.perf_counter()
        with closing(HTTPConnection(url.removeprefix("http://"), timeout=60)) as connection:
            connection.request("GET", "/health")
            if (status := connection.getresponse().status) != 200:
                raise ValueError(f"/health answered {status}")
        seen.slowest_health = max(seen.slowest_health, time.perf_counter() - start)
