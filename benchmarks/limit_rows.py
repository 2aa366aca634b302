"""The rows of `benchmarks.limits`: what is sent just under each default limit, and past it."""

import asyncio
import json
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPResponse, IncompleteRead
from typing import Any

import grpc

from benchmarks.limit_trial import ENDLESS, GENERATE, SHORT, Trial
from benchmarks.watched import (
    CHAT,
    CONTEXT,
    LONGEST_TOKEN,
    RefusedError,
    compact,
    read_to_end,
)
from seedspec.transport.rpc import open_channel
from seedspec.v1 import generation_pb2 as pb
from seedspec.v1 import prompt_pb2

MIB = 1 << 20
_HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n"
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


@dataclass(frozen=True)
class Row:
    limit: str
    run: Callable[[Trial], None]
    most_mb: int
    open_files: int | None


ROWS: dict[str, Row] = {}


def row(
    limit: str, most_mb: int = 1000, open_files: int | None = None
) -> Callable[[Callable[[Trial], None]], None]:
    def register(run: Callable[[Trial], None]) -> None:
        ROWS[run.__name__.replace("_", "-")] = Row(limit, run, most_mb, open_files)

    return register


@row("8 MiB")
def request_bytes(trial: Trial) -> None:
    trial.answered(trial.http(user="a" * (8 * MIB - 100)))
    trial.refused(trial.http(user="a" * 80 * MIB), "413 .* 8388608 bytes")
    trial.refused(trial.grpc(["a" * 80 * MIB]), "8388608")


@row("4 million ids are refused in 300 MB", most_mb=300)
def four_million_ids(trial: Trial) -> None:
    trial.refused(trial.http(prompt=[7] * 4_000_000), "400 body: .* values")
    trial.refused(trial.grpc([[7] * 4_000_000]), "values")


@row("2,359,296; ten times is over 8 MiB")
def values(trial: Trial) -> None:
    trial.answered(trial.http(metadata=[0.5, 7] * 1_179_000))
    trial.refused(trial.http(metadata=[7] * 23_590_000), "413")
    trial.refused(trial.http(prompt=[0.5, 7] * 1_179_000), "400 prompt")
    trial.refused(trial.http(stop_token_ids=[0.5, 7] * 1_179_000), "400 stop_token_ids")
    trial.refused(trial.grpc(stop_token_ids=[7] * 8_000_000), "values")


@row("262,144")
def objects(trial: Trial) -> None:
    trial.answered(trial.http(metadata=[{}] * 262_000))
    trial.answered(trial.http(CHAT, messages=[{"role": "user", "content": "a"}] * 52_000))
    for name in ("metadata", "prompt", "guided_choice"):
        trial.refused(trial.http(**{name: [[]] * 2_620_000}), "262144 objects")
    trial.refused(trial.http(CHAT, messages=[{}] * 262_000), r"messages\[0\]")
    trial.refused(trial.http(logit_bias=dict.fromkeys(map(str, range(250_000)))), "4096")
    turn = prompt_pb2.Chat(messages=[{}]).SerializeToString()  # type: ignore[list-item]
    chat = prompt_pb2.Chat.FromString(turn * 2_620_000)
    request = pb.GenerateRequest(prompts=[prompt_pb2.Prompt(chat=chat)]).SerializeToString()
    trial.refused(partial(trial.send_over_grpc, request), "262144 objects")
    receipt = '{"a":[' + "[]," * 2_620_000 + "[]]}"
    trial.refused(partial(trial.gateway.client.replay, receipt), "262144 objects")


@row("15 of the largest to parse, at once")
def many_bodies(trial: Trial) -> None:
    send = trial.http(prompt=[300] * 2_090_000)  # each id is an object, and past the context
    trial.answered(*[partial(trial.refused, send, "context", 30)] * 15)
    trial.slowest_reply = 0


@row("65,536 tokens")
def context(trial: Trial) -> None:
    trial.both({"prompt": [[7] * (CONTEXT - 1)]}, {"prompt": [[7] * 10 * CONTEXT]}, "context of")
    trial.both({"prompt": ["ab" * (CONTEXT - 1)]}, {"prompt": ["ab " * 2_700_000]}, "context of")


@row("2,097,152")
def prompt_tokens(trial: Trial) -> None:
    under, past = ({"prompt": [[7] * 16_383] * count, "n": 128} for count in (1, 10))
    trial.both(under, past, "2097152 tokens")


@row("128, and 2,048")
def replies(trial: Trial) -> None:
    trial.both({"n": 128}, {"n": 1280}, "n: must be from 1 to 128")
    under = {"prompt": [[7]] * 2048, "return_receipt": True}
    trial.both(under, {"prompt": [[7]] * 20_480}, "1 to 2048 prompts")


@row("64 of 1,024 characters; 4,096 ids")
def stops(trial: Trial) -> None:
    trial.both({"stop": ["a" * 1024] * 64}, {"stop": ["a"] * 640}, "at most 64")
    trial.both({}, {"stop": ["a" * 10_240]}, "1024 characters")
    trial.both({"stop_token_ids": [*range(512)] * 8}, {"stop_token_ids": [*range(40_960)]}, "4096")


@row("32 MiB")
def receipt_parameters(trial: Trial) -> None:
    asked = {"stop": ["a" * 1000] * 64, "n": 128, "return_receipt": True}
    past = {**asked, "stop": ["\x01" * 1000] * 64, "prompt": [[7]] * 7}  # each takes six bytes
    trial.both({**asked, "prompt": [[7]] * 4}, past, "33554432 bytes")


@row("256 KiB, and 100 deep")
def grammar(trial: Trial) -> None:
    def nested(depth: int) -> Any:
        return json.loads("[" * depth + "]" * depth)

    under, past = ({"description": "a" * size} for size in (261_000, 2_621_440))
    trial.answered(trial.http(guided_json=under))
    trial.refused(trial.http(guided_json=past, prompt=[[7]] * 2048), "may have 262144")
    trial.answered(trial.http(guided_json={"examples": nested(98)}))
    body = b'{"guided_json":' + b"[" * 1000 + b"]" * 1000 + b"}"
    trial.refused(partial(trial.gateway.post, body), "100 deep")


@row("5 s of CPU, which its refusal takes")
def grammar_time(trial: Trial) -> None:
    trial.answered(trial.http(guided_regex="a?" * 100))
    trial.refused(trial.http(guided_regex="a?" * 100_000), "compile in 5 seconds", 5 + 2)


@row("4,096 replies")
def queue(trial: Trial) -> None:
    many = [[7]] * 2047
    trial.answered(trial.http(prompt=many), trial.grpc(many))
    with trial.holding(2, prompt=many, max_tokens=1000):
        for send in [trial.http(prompt=many), trial.grpc(many)] * 9:
            trial.refused(send, "of 4096 replies")


@row("8,388,608")
def held_tokens(trial: Trial) -> None:
    prompts = [[300 + index % 200] * 4096 for index in range(255)]  # twice each: 2,088,960 tokens
    trial.answered(*[trial.http(prompt=prompts, n=2)] * 4)
    with trial.holding(4, prompt=prompts, n=2, max_tokens=9000):
        for _ in range(36):
            trial.refused(trial.http(prompt=[7] * 16_383, n=128), "of 8388608 prompt tokens")


@row("16 MiB; a refusal's time is from reading on")
def unread_bytes(trial: Trial) -> None:
    asked = {"prompt": [7], "n": 128, "return_origins": True, "stream": True, **ENDLESS}
    response = trial.gateway.open({**asked, "max_tokens": 1000})  # 126 bytes a token
    trial.wait_until_quiet()
    trial.answered(partial(read_to_end, response))
    response = trial.gateway.open({**asked, "max_tokens": 10_000})
    trial.wait_until_quiet()
    trial.refused(partial(read_to_end, response), "16777216 bytes of the reply unread")


@row("128 MiB: n 128, 5,600 tokens, 20 logprobs")
def reply_bytes(trial: Trial) -> None:
    asked = {"n": 128, "logprobs": 20, **ENDLESS}
    trial.answered(trial.http(max_tokens=5600, **asked))
    for send in (trial.http, trial.grpc):
        trial.refused(send(max_tokens=56_000, **asked), "134217728 bytes .* stream them")


@row("The same: n 128, 2,000 echoed tokens, over gRPC")
def echo_bytes(trial: Trial) -> None:
    asked = {"n": 128, "logprobs": 20, "echo": True}
    trial.answered(trial.grpc([[7] * 2000], **asked))
    trial.refused(trial.grpc([[7] * 16_000], **asked), "may hold 134217728")
    trial.refused(trial.http(prompt=[7] * 16_000, stream=True, **asked), "may hold 134217728")


@row("384 MiB")
def output_bytes(trial: Trial) -> None:
    # gRPC copies a response to send it, so these take the most: 125 MiB each, of echoed text.
    trial.answered(*[trial.grpc([[LONGEST_TOKEN] * 16_000], n=63, echo=True)] * 3)
    echoed = {"prompt": [7] * 6000, "n": 128, "logprobs": 20, "echo": True}  # 126 MiB
    with trial.holding(3, **echoed):
        for _ in range(27):
            trial.refused(trial.http(**echoed), "429 .* 402653184 bytes of output")


@row("128 MiB")
def input_bytes(trial: Trial) -> None:
    body = compact({**SHORT, "user": "a" * (8 * MIB - 100)})
    head = _HEAD % len(body) + body[:-1]

    def finish(upload: socket.socket) -> None:
        with suppress(ConnectionError):
            upload.sendall(body[-1:])
        with HTTPResponse(upload) as response:
            response.begin()
            if response.status != 200:
                raise RefusedError(response.read().decode())

    with ExitStack() as uploads:
        trial.answered(
            *[partial(finish, uploads.enter_context(trial.connect(head))) for _ in range(16)]
        )
        stalled = [uploads.enter_context(trial.connect(head)) for _ in range(160)]
        trial.answered(trial.http(user="a" * MIB), trial.grpc())
        for upload in stalled[:144]:
            trial.refused(partial(finish, upload), "134217728 bytes of requests")


@row("2,048 that wait to send")
def silent_calls(trial: Trial) -> None:
    async def crowd() -> None:
        async with grpc.aio.insecure_channel(trial.gateway.address) as channel:
            start_call: Any = channel.stream_unary(GENERATE)
            calls = [start_call() for _ in range(2040)]
            await asyncio.sleep(2)
            await asyncio.to_thread(trial.answered, trial.grpc())
            trial.expect(not any(it.done() for it in calls), "one under the limit was refused")
            while len(calls) < 20_480:
                calls += [start_call() for _ in range(500)]
                # The oldest that wait are refused. One of these may be being read instead.
                start, oldest = time.perf_counter(), calls[-2203:-2200]
                refusal = await next(asyncio.as_completed([it.details() for it in oldest]))
                trial.note_refusal(refusal, "2048 calls", time.perf_counter() - start)
            await asyncio.sleep(1)
            await asyncio.to_thread(trial.answered, trial.grpc())

    asyncio.run(crowd())


@row("1,024 on each port, within 2,176 open files", open_files=2176)
def connections(trial: Trial) -> None:
    trial.gateway.client.model()  # so that it has its connection
    with ExitStack() as opened:
        idle = deque(opened.enter_context(trial.connect()) for _ in range(1000))
        for _ in range(1000):
            opened.enter_context(trial.connect(_PREFACE, to_grpc=True))
        trial.answered(trial.http(), trial.grpc())
        trial.expect(not _has_ended(idle[0]), "a connection under the limit was dropped")
        held = []
        for _ in range(9240):  # gRPC can only close one that is past the limit
            start, extra = time.perf_counter(), trial.connect(_PREFACE, to_grpc=True)
            with suppress(ConnectionResetError):
                if extra.recv(9):
                    held.append(opened.enter_context(extra))
                    continue
            extra.close()
            trial.note_refusal("", "", time.perf_counter() - start)
        trial.expect(len(held) <= 1024, f"the gRPC port took {len(held)} more connections")
        for _ in range(9240):
            idle.append(opened.enter_context(trial.connect()))
            if len(idle) > 1100:
                with idle.popleft() as oldest:
                    trial.refused(partial(_raise_answer, oldest), "429 .* 1024 connections")
        trial.answered(trial.http(), trial.gateway.client.model)


@row("45 s to send, and 60 s to read on")
def stalls(trial: Trial) -> None:
    body, done = compact(SHORT), threading.Event()
    long = {"prompt": [7] * 1500, "max_tokens": 0, "n": 16, "logprobs": 20, "echo": True}
    read_late, never_read = trial.gateway.open(long), trial.gateway.open(long)
    with open_channel(trial.gateway.address, None) as channel, ExitStack() as opened:
        opened.callback(done.set)
        generate: Any = channel.stream_unary(GENERATE)
        call = generate.future(iter(done.wait, True))
        starts = [(it, False) for it in (_HEAD % len(body), b"", _HEAD[:20], _HEAD % 9 + b"{")]
        starts += [(it, True) for it in (b"", _PREFACE[:9], _PREFACE)]
        slow, *stalled = [opened.enter_context(trial.connect(*it)) for it in starts]
        time.sleep(43)
        slow.sendall(body)
        trial.expect(slow.recv(999).startswith(b"HTTP/1.1 200"), "a slow request was refused")
        time.sleep(2)
        trial.refused(call.result, "within 45 seconds")
        for connection in stalled[:3]:
            trial.refused(partial(_raise_answer, connection), "408 .* within 45 seconds")
        time.sleep(9)
        trial.answered(partial(read_to_end, read_late))
        time.sleep(5)
        trial.expect(all(map(_has_ended, stalled)), "a silent connection was open after 60 s")
        time.sleep(3)
        trial.refused(partial(_read_cut_short, never_read), "cut short")


def _has_ended(connection: socket.socket) -> bool:
    readable = select.poll()
    readable.register(connection, select.POLLRDHUP)
    return bool(readable.poll(0))


def _raise_answer(connection: socket.socket) -> None:
    """Reads until the gateway closes the connection, and raises what it said."""
    answer = b""
    with suppress(ConnectionResetError):
        while more := connection.recv(4096):
            answer += more
    raise RefusedError(" ".join(answer.decode(errors="replace").split()))


def _read_cut_short(response: HTTPResponse) -> None:
    try:
        read_to_end(response)
    except (IncompleteRead, ConnectionResetError) as error:
        raise RefusedError("the response was cut short") from error
