"""Clients that connect, and then stall, on either port."""

import json
import socket
import ssl
import threading
from contextlib import ExitStack, closing, suppress
from unittest import mock

import grpc
import pytest

from gateway.config import RequestLimits
from gateway.fronts import grpc_reading
from gateway.fronts.http import events
from seedspec.errors import QUEUE_IS_FULL
from tests.operations.test_security import get, issue
from tests.support.http import COMPLETIONS, Http
from tests.support.models import LONG
from tests.support.services import HOST, Services, health, wait_until

HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n"
PROBE = b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n"
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


@pytest.fixture(scope="module")
def verifier(endless):
    with Services() as services:
        yield services.verifier(endless, kv_cache_tokens=8 * LONG)


@pytest.fixture
def limited(services, endless, verifier):
    return lambda tls=None, **limits: services.gateway(
        endless, verifier, http=True, tls=tls, settings={"requests": RequestLimits(**limits)}
    )


@pytest.fixture
def connect():
    """Opens a connection to an address or a URL, and sends it some bytes."""

    def opened(address, data=b""):
        port = int(address.rpartition(":")[2])
        connection = stack.enter_context(socket.create_connection((HOST, port), timeout=20))
        connection.sendall(data)
        return connection

    with ExitStack() as stack:
        yield opened


def until_closed(connection):
    data = b""
    with suppress(ConnectionResetError):
        while more := connection.recv(1 << 16):
            data += more
    return data


@pytest.fixture
def silent_call():
    """Starts a call that never sends its message."""
    done = threading.Event()

    def start(front, method="seedspec.v1.GenerationService/Generate"):
        channel = stack.enter_context(grpc.insecure_channel(front.address))
        return channel.stream_unary(f"/{method}").future(iter(done.wait, True))

    with ExitStack() as stack:
        yield start
        done.set()


def test_stalled_connections_are_dropped_and_a_running_request_is_not(
    limited, connect, silent_call
):
    front = limited(send_seconds=0.6)
    with closing(
        Http(front.url).send(
            "POST", COMPLETIONS, {"prompt": [3], "max_tokens": LONG, "stream": True}
        )
    ) as running:
        stream, idle = running.getresponse(), connect(front.url, PROBE)
        starts = [b"", HEAD[:20], HEAD % 9 + b"{", PROBE + HEAD[:20]]
        stalled = [connect(front.url, data) for data in starts]
        over_grpc = [connect(front.address, data) for data in (b"", PREFACE[:9])]
        calls = [silent_call(front), silent_call(front, "grpc.health.v1.Health/Check")]
        for connection in stalled:
            assert b"408 Request Timeout" in until_closed(connection)
        for connection in over_grpc:
            until_closed(connection)
        for call in calls:
            assert "not sent within 0.6 seconds" in call.exception(20).details()
        assert idle.recv(999).startswith(b"HTTP/1.1 200")
        idle.sendall(HEAD[:20])
        assert b"408 Request Timeout" in until_closed(idle)
        assert not front.gateway.admission.is_idle
        assert stream.readline().startswith(b"data: ")


def test_past_the_limit_the_longest_stalled_connection_goes(limited, connect):
    front = limited(max_connections=8)
    stalled = [connect(front.url) for _ in range(30)]
    assert Http(front.url).call("GET", "/health")[0] == 200
    assert Http(front.url).post(COMPLETIONS, prompt=[3], max_tokens=1)
    assert health(front.address) == "SERVING"
    for connection in stalled[:22]:
        until_closed(connection)


def test_requests_leave_connections_for_probes(limited):
    front = limited(max_connections=5)
    body = {"prompt": [3], "max_tokens": LONG, "stream": True}
    with ExitStack() as stack:
        send = Http(front.url).send
        responses = [
            stack.enter_context(closing(send("POST", COMPLETIONS, body))).getresponse()
            for _ in range(5)
        ]
        assert [response.status for response in responses] == [200, 200, 200, 429, 429]
        assert Http(front.url).call("GET", "/health")[0] == 200


def test_stalled_tls_handshakes_are_bounded_too(limited, connect, tmp_path):
    tls = issue(tmp_path / "tls", HOST)
    front = limited(tls, max_connections=4, send_seconds=1)
    stalled = [connect(front.url, b"\x16\x03") for _ in range(12)]
    context = ssl.create_default_context(cafile=tls.authority)
    assert get(f"{front.url}/health", context=context) == 200
    for connection in [*stalled, connect(front.address, b"\x16\x03")]:
        until_closed(connection)


def test_the_grpc_port_takes_only_so_many_connections(limited, connect):
    front = limited(max_connections=4)
    for _ in range(4):
        assert connect(front.address, PREFACE).recv(9)  # the server's settings
    assert until_closed(connect(front.address)) == b""
    assert Http(front.url).post(COMPLETIONS, prompt=[3], max_tokens=1)


def test_stalled_uploads_give_way_to_one_that_ends(limited, connect):
    front = limited(max_request_bytes=100_000, max_input_bytes=200_000)
    budget, stalled = front.gateway.admission.input, []
    for count in (1, 2):
        stalled.append(connect(front.url, HEAD % 100_000 + b" " * 99_000))
        wait_until(lambda count=count: budget.held == count * 99_000)
    assert Http(front.url).post(COMPLETIONS, prompt=[3], max_tokens=1, user="a" * 90_000)
    assert stalled[0].recv(999).startswith(b"HTTP/1.1 429")
    wait_until(lambda: budget.held == 99_000)
    assert connect(front.url, HEAD % 100_001).recv(999).startswith(b"HTTP/1.1 413")


def test_silent_calls_shut_out_none_that_sends(limited, silent_call, monkeypatch):
    for name, value in [("_PLACES", 1), ("MOST_WAITING", 2), ("_STALL_SECONDS", 0.5)]:
        monkeypatch.setattr(grpc_reading, name, value)
    front = limited()
    calls = [silent_call(front) for _ in range(12)]
    wait_until(lambda: any(call.done() for call in calls))
    assert front.client.generate([3], max_tokens=1, timeout=20).finish_reason == "length"
    assert next(it for it in calls if it.done()).details().startswith(QUEUE_IS_FULL)


def test_a_silent_stream_gets_comments(limited, monkeypatch):
    monkeypatch.setattr(events, "KEEP_ALIVE_SECONDS", 0.05)
    front = limited()
    body = {"prompt": [3], "max_tokens": 1, "stream": True}
    with mock.patch.object(front.gateway.lanes[0].scheduler, "schedule", list):
        connection = Http(front.url).send("POST", COMPLETIONS, body)
        response = connection.getresponse()
        assert response.read(28) == b": keep-alive\n\n" * 2
    with closing(connection):
        *_, last, done, _ = response.read().split(b"\n\n")
    assert json.loads(last.removeprefix(b"data: "))["choices"][0]["finish_reason"] == "length"
    assert done == b"data: [DONE]"
