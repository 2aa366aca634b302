"""Long replies are held compactly, sent in parts, and bounded, alone and together."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from unittest import mock

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.config import RequestLimits
from gateway.fronts.http.encoding import encode, encode_in_parts
from gateway.replies import delivery, outbox
from seedspec import Completion, InvalidRequestError, RequestError
from seedspec.errors import QUEUE_IS_FULL
from seedspec.transport.api_messages import encode_parameters, encode_prompt
from seedspec.v1 import generation_pb2 as pb
from tests.support import models, tokenizers
from tests.support.http import CHAT, COMPLETIONS, Http
from tests.support.models import LONG
from tests.support.services import Services, ask, bits, wait_until
from tests.support.tokenizers import VOCAB_SIZE


@pytest.fixture(scope="module")
def small(endless):
    """A gateway that holds 400 kB for a request, and 1.2 MB for all."""
    limits = RequestLimits(
        max_reply_bytes=400_000, max_output_bytes=500_000, max_unread_bytes=450_000
    )
    with Services() as services:
        verifier = services.verifier(endless, kv_cache_tokens=8 * LONG)
        yield services.gateway(endless, verifier, http=True, settings={"requests": limits})


def num_rounds(front):
    return front.gateway.metrics.registry.get_sample_value("seedspec_batch_size_count")


@pytest.mark.parametrize(
    ("asked", "advice"),
    [
        ({"max_tokens": 100, "ignore_eos": True}, "max_tokens: .* stream them, or lower n"),
        ({"min_tokens": 100}, "max_tokens: .* stream them, or lower n"),
        ({"max_tokens": 300}, "max_tokens: .* stream them, or lower n"),
        ({"max_tokens": 0, "echo": True}, "echo: .* lower n or logprobs"),
    ],
)
def test_replies_that_are_sure_to_be_too_large_are_refused_before_the_work(small, asked, advice):
    asked, before = {"n": 32, "logprobs": 20, **asked}, num_rounds(small)
    with pytest.raises(InvalidRequestError, match=advice):
        small.client.generate_many([[3] * 100], **asked)
    assert (
        Http(small.url).call(
            "POST", COMPLETIONS, {"prompt": [3] * 100, "max_tokens": 100, **asked}
        )[0]
        == 400
    )
    assert num_rounds(small) == before


def test_a_high_ceiling_is_refused_only_if_the_replies_reach_the_limit(small):
    short = small.client.generate_many([[5]], n=16, logprobs=20)
    assert {reply.finish_reason for reply in short} == {"stop"}
    with pytest.raises(InvalidRequestError, match="more than the 400000 bytes"):
        small.client.generate_many([[3]], n=32, logprobs=20, max_tokens=250)
    streamed = small.client.stream([3], n=32, logprobs=20, max_tokens=80)
    assert sum(len(piece.logprobs) for piece in streamed) == 32 * 80  # which is over the limit
    wait_until(lambda: small.gateway.admission.output.held == 0)


def test_past_the_total_a_stalled_holder_goes_and_ordinary_requests_stay(small):
    output, request = small.gateway.admission.output, ask([3], seed=1, max_tokens=20)
    reference, ended = request.send(small.client), []
    with output.share() as large:
        large.evict, large.is_stalled = ended.append, lambda: True
        large.add(1_199_000)
        assert bits(request.send(small.client)) == bits(reference)
        with pytest.raises(RequestError, match=f"^{QUEUE_IS_FULL}.* 1200000 bytes of output"):
            small.client.generate([3] * 400, echo=True, logprobs=20, max_tokens=0)
        assert not ended
        assert len(small.client.generate([3], logprobs=20, max_tokens=300).logprobs) == 300
        assert ended


def test_the_most_that_passes_the_first_check_is_answered_on_both_fronts(small):
    asked = {"n": 8, "logprobs": 20, "ignore_eos": True, "max_tokens": 400_000 // 176 // 8}
    assert len(small.client.generate_many([[3]], **asked)) == 8
    assert len(Http(small.url).post(COMPLETIONS, prompt=[3], **asked)["choices"]) == 8


def test_clients_that_overflow_the_total_and_retry_all_finish(small):
    def send(_):
        for refusals in range(200):
            with suppress(RequestError):
                small.client.generate_many([[3]], n=16, logprobs=20, max_tokens=100)
                return refusals
        raise AssertionError("it never finished")

    with ThreadPoolExecutor(6) as pool:
        refusals = list(pool.map(send, range(6)))
    assert min(refusals) == 0 < max(refusals)


def test_what_is_kept_for_a_receipt_counts(small):
    with closing(small.client.stream([3], n=32, logprobs=0, return_receipt=True)) as pieces:
        read = 0
        while read < 1000:
            read += len(next(pieces).token_ids)
        assert small.gateway.admission.output.held >= 16 * read
    wait_until(lambda: small.gateway.admission.output.held == 0)


def test_a_whole_response_that_is_never_read_is_dropped(services, endless):
    settings = {"requests": RequestLimits(read_seconds=1)}
    front = services.serve(endless, http=True, settings=settings)
    body = {"prompt": [3], "max_tokens": 1, "n": 128, "return_receipt": True}
    body["stop"] = ["\x01" * 400] * 64  # which makes 20 MB of receipts, for little work
    with closing(Http(front.url).send("POST", COMPLETIONS, body)) as connection:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        response = connection.getresponse()
        assert response.getheader("transfer-encoding") == "chunked"
        wait_until(lambda: front.gateway.is_idle)
        assert front.gateway.admission.output.held == 0
        with pytest.raises(Exception, match=r"IncompleteRead|reset"):
            response.read()


def test_an_unread_grpc_response_counts_until_its_client_leaves(small):
    asked = encode_parameters({"echo": True, "logprobs": 20, "max_tokens": 0})
    request = pb.GenerateRequest(prompts=[encode_prompt([3] * 1000, "")], parameters=asked)
    gateway, before = small.gateway, num_rounds(small)
    with grpc.insecure_channel(small.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        generate = channel.unary_stream("/seedspec.v1.GenerationService/Generate")
        unread = generate(request.SerializeToString())
        wait_until(lambda: num_rounds(small) > before and gateway.is_idle)
        assert gateway.admission.output.held > 200_000
        unread.cancel()
    wait_until(lambda: gateway.admission.output.held == 0)


def test_joining_and_encoding_in_turns_change_no_reply(front):
    asked = {"seed": 5, "n": 3, "max_tokens": 16, "return_receipt": True, "return_token_ids": True}
    echoed, http = {**asked, "echo": True, "logprobs": 3}, Http(front.url)
    chat = {**asked, "messages": [{"role": "user", "content": "Hi"}], "logprobs": True}

    def replies():
        streamed = Completion.join_all(front.client.stream("Hello world", **echoed))
        assert list(map(bits, streamed)) == list(
            map(bits, front.client.generate_many(["Hello world"], **echoed))
        )
        whole = http.post(COMPLETIONS, prompt="Hello world", **echoed)["choices"]
        chunks = [
            it["choices"][0] for it in http.stream(COMPLETIONS, prompt="Hello world", **echoed)
        ]
        for name, values in whole[1]["logprobs"].items():
            assert values == [v for it in chunks if it["index"] == 1 for v in it["logprobs"][name]]
        return list(map(bits, streamed)), whole, http.post(CHAT, **chat)["choices"]

    usual = replies()
    with (
        mock.patch.object(outbox, "_SPARE_PIECES", -6),
        mock.patch.object(delivery, "_MOST_LOGPROBS", 0),
        mock.patch.object(delivery, "_TURN_BYTES", 50),
    ):
        assert replies() == usual


def test_a_long_response_is_encoded_over_many_turns_of_the_event_loop(front):
    body = {"prompt": [3] * 400, "max_tokens": 0, "n": 8, "echo": True, "logprobs": 20}
    with mock.patch.object(delivery, "_one_turn", wraps=delivery._one_turn) as turn:
        assert len(Http(front.url).post(COMPLETIONS, **body)["choices"]) == 8
    assert turn.call_count > 6


@settings(max_examples=30)
@given(
    st.recursive(
        st.none() | st.text() | st.floats(allow_nan=False, allow_infinity=False),
        lambda inner: st.lists(inner, max_size=70) | st.dictionaries(st.text(), inner),
    )
)
def test_json_in_parts_is_json(value):
    expected = json.dumps(value, separators=(",", ":")).encode()
    assert b"".join(encode_in_parts(value)) == encode(value) == expected


def test_the_client_takes_a_response_of_over_64_mib(services, tmp_path):
    word = "a" * 200  # so that few tokens make many bytes
    tokenizer = tokenizers.byte_level()
    tokenizer.add_tokens([word])
    model = models.save(models.llama(vocab_size=VOCAB_SIZE + 1), tmp_path, tokenizer=tokenizer)
    client = services.serve(model).client
    replies = client.generate_many([[VOCAB_SIZE] * 500] * 6, n=128, echo=True, max_tokens=0)
    assert sum(len(reply.prompt_text) for reply in replies) > 64 << 20
