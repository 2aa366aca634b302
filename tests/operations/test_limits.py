"""Past a limit comes a quick refusal, and the other requests go on."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest

from gateway.config import RequestLimits
from seedspec import InvalidRequestError, RequestError
from seedspec.transport.api_messages import encode_parameters, encode_prompt
from seedspec.v1 import generation_pb2, generation_pb2_grpc
from tests.support.cluster import metric
from tests.support.http import COMPLETIONS, Http
from tests.support.models import LONG
from tests.support.services import ask, bits, wait_until


@pytest.fixture
def limited(services, endless):
    def start(**limits):
        verifier = services.verifier(endless, kv_cache_tokens=8 * LONG)
        settings = {"requests": RequestLimits(**limits)}
        return verifier, services.gateway(endless, verifier, http=True, settings=settings)

    return start


def test_a_full_queue_refuses_and_then_recovers(limited):
    verifier, front = limited(max_queue=3)
    with closing(front.client.stream([3], n=2)) as running:
        next(running)
        assert front.client.generate([3], max_tokens=1).finish_reason == "length"
        with pytest.raises(RequestError, match="holds 2 of 3 replies") as refusal:
            front.client.generate_many([[3]], n=2)
        assert refusal.value.code is grpc.StatusCode.RESOURCE_EXHAUSTED
        body = {"prompt": [3], "n": 2, "stream": True}
        with closing(Http(front.url).send("POST", COMPLETIONS, body)) as connection:
            response = connection.getresponse()
            assert (response.status, response.getheader("retry-after")) == (429, "1")
    wait_until(lambda: verifier.is_empty)
    assert len(front.client.generate_many([[3]], n=3, max_tokens=1)) == 3
    with pytest.raises(InvalidRequestError, match="4 replies are more than the queue's 3"):
        front.client.generate_many([[3]], n=4)


def test_a_request_of_too_many_bytes(limited):
    _, front = limited(max_request_bytes=2000)
    assert front.client.generate([3] * 1900, max_tokens=1).usage.prompt_tokens == 1900
    with pytest.raises(RequestError, match="2000") as refusal:
        front.client.generate([3] * 2001)
    assert refusal.value.code is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert Http(front.url).call("POST", COMPLETIONS, {"prompt": "a" * 2000})[0] == 413


def test_tokenising_too_many_prompts_stalls_no_stream(limited):
    verifier, front = limited()
    with closing(front.client.stream([3])) as pieces, ThreadPoolExecutor(1) as pool:
        next(pieces)
        huge = pool.submit(front.client.generate_many, ["x y " * 4000] * 400, max_tokens=1)
        wait_until(lambda: front.gateway.admission._replies == 2)  # it is being validated
        (sequence,) = front.gateway.lanes[0].scheduler.running
        before = sequence.reply.num_tokens
        with pytest.raises(InvalidRequestError, match="more than 2097152 tokens"):
            huge.result()
        assert sequence.reply.num_tokens - before > 20
        assert len(verifier.engine.cache) == 1


STALLED = {"prompt": [3], "max_tokens": LONG, "n": 4, "logprobs": 20, "stream": True}


def stall_over_grpc(front):
    """Returns a function that reads on, and gives the error."""
    channel = grpc.insecure_channel(front.address, [("grpc.http2.bdp_probe", 0)])
    request = generation_pb2.GenerateStreamRequest(
        prompts=[encode_prompt([3], "")], parameters=encode_parameters({"n": 4, "logprobs": 20})
    )
    call = generation_pb2_grpc.GenerationServiceStub(channel).GenerateStream(request)

    def read():
        with channel, pytest.raises(grpc.RpcError):
            list(call)
        assert call.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        return call.details()

    return read


def stall_over_http(front):
    connection = Http(front.url).send("POST", COMPLETIONS, STALLED)
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)

    def read():
        with closing(connection):
            last = connection.getresponse().read().decode().split("\n\n")[-2]
        return json.loads(last.removeprefix("data: "))["error"]["message"]

    return read


@pytest.mark.parametrize("stall", [stall_over_grpc, stall_over_http])
def test_a_client_that_stops_reading_gets_an_error_and_one_that_reads_gets_all(limited, stall):
    verifier, front = limited(max_unread_bytes=200_000, max_queue=5)
    read = stall(front)
    wait_until(lambda: len(verifier.engine.cache) == 4)
    request = ask([3], seed=1, max_tokens=300, logprobs=20)  # it too is longer than the limit
    beside = request.send(front.client)
    wait_until(lambda: verifier.is_empty, 60)
    assert len(front.client.generate_many([[3]], n=4, max_tokens=1)) == 4  # it holds one place
    assert "200000 bytes of the reply unread" in read()
    assert bits(beside) == bits(request.send(front.client))
    name = "gen_ai_server_request_duration_seconds_count"
    assert metric(front.url, name, error_type="RESOURCE_EXHAUSTED") == 1


def test_a_client_that_never_reads_again_loses_its_last_place(limited):
    verifier, front = limited(max_unread_bytes=200_000, read_seconds=0.5)
    read = stall_over_grpc(front)
    wait_until(lambda: not verifier.is_empty)
    wait_until(lambda: front.gateway.is_idle)
    assert "unread" in read()


def test_a_drain_waits_for_a_finished_reply_to_be_read(limited):
    _, front = limited()
    body = {"prompt": [3] * 300, "max_tokens": 0, "n": 64, "echo": True, "logprobs": 20}
    with closing(Http(front.url).send("POST", COMPLETIONS, body)) as connection:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
        response = connection.getresponse()
        front.drain()
        time.sleep(2)
        assert not front.has_ended
        assert len(json.loads(response.read())["choices"]) == 64
    wait_until(lambda: front.has_ended)
