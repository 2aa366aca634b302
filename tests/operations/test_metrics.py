"""/metrics and the log, against what the clients got."""

import json
import logging
from contextlib import closing

import grpc
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from gateway.observing import requests
from seedspec import InvalidRequestError, RequestError
from seedspec.transport.api_messages import encode_parameters, encode_prompt
from seedspec.v1 import generation_pb2, generation_pb2_grpc
from seedspec_cli import logs
from tests.support.cluster import metric
from tests.support.http import CHAT, COMPLETIONS, Http
from tests.support.services import ask, draft_counts, health, together, wait_until


def test_metrics_add_up_to_the_replies(services, target, draft):
    verifier = services.verifier(target, kv_cache_tokens=256)
    front = services.gateway(target, verifier, services.drafter(draft), 3, http=True)
    replies = front.client.generate_many(["Hello world"], seed=0, n=6, max_tokens=120)
    replies += together(
        front.client, [ask([{"role": "user", "content": "Hi"}], seed=0, max_tokens=1)]
    )
    with pytest.raises(InvalidRequestError):
        front.client.generate("Hello", top_p=2)

    def read(name, **labels):
        return metric(front.url, name, **labels)

    requests = "gen_ai_server_request_duration_seconds_count"
    assert read(requests, gen_ai_operation_name="chat", gen_ai_provider_name="seedspec") == 1
    assert [read(requests, error_type=kind) for kind in ("", "INVALID_ARGUMENT")] == [2, 1]
    assert read("gen_ai_server_time_to_first_token_seconds_count") == 7
    assert read("gen_ai_server_time_per_output_token_seconds_count") == 6
    assert read("seedspec_tokens_total", kind="output") == 6 * 120 + 1
    accepted = [read("seedspec_drafts_accepted_total", position=n) for n in "1234"]
    judged = [read("seedspec_drafts_judged_total", position=n) for n in "123"]
    assert sum(accepted) == draft_counts(replies)[0]
    assert judged[0] > accepted[0] >= judged[1] > accepted[1] >= judged[2] > accepted[2]
    assert accepted[2] > accepted[3] == 0
    assert read("seedspec_preemptions_total") > 0
    assert read("seedspec_batch_size_sum") > read("seedspec_batch_size_count") > 0
    assert read("seedspec_worker_kv_pages", role="verifier") == 16
    wait_until(lambda: read("seedspec_worker_sequences") == 0)


@pytest.mark.parametrize("asked", [False, True])
def test_a_prompt_is_logged_only_if_asked_for_and_forges_no_line(services, target, caplog, asked):
    caplog.set_level(logging.INFO, "gateway.observing")
    prompt = 'secret\n12:00:00 gateway ERROR " status=FORGED \x1b[31m\u2028'
    services.serve(target, settings={"record_prompts": asked}).client.generate(
        prompt, seed=7, max_tokens=2
    )
    (record,) = (record for record in caplog.records if record.name.startswith("gateway.observing"))
    text, structured = (style("gateway").format(record) for style in (logs._Text, logs._Json))
    assert text.isprintable()
    assert structured.isprintable()
    assert ("secret" in text) == asked
    event = json.loads(structured)
    assert (event["status"], event["seed"], event["output_tokens"]) == ("OK", 7, 2)
    assert event.get("prompts") == ([prompt] if asked else None)


@pytest.fixture
def last_request(front, caplog, monkeypatch):
    """Gives a function that returns the last request's log message and fields, and its span's."""
    caplog.set_level(logging.INFO, "gateway.observing")
    spans, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(requests, "tracer", provider.get_tracer("test"))

    def read():
        wait_until(lambda: front.gateway.admission.is_idle and caplog.records)
        (record,) = caplog.records
        caplog.clear()
        return record.getMessage(), record.fields, spans.get_finished_spans()[-1].attributes

    return read


def test_a_prompt_counts_once_whatever_n_is(front, last_request):
    def counted():
        return [metric(front.url, "seedspec_tokens_total", kind=it) for it in ("input", "cached")]

    before = counted()
    usage = Http(front.url).post(COMPLETIONS, prompt=[[5] * 40, [6] * 5], n=3)["usage"]
    _, logged, span = last_request()
    assert (
        usage["prompt_tokens"] == logged["input_tokens"] == span["gen_ai.usage.input_tokens"] == 45
    )
    assert usage["completion_tokens"] == logged["output_tokens"]
    assert counted() == [
        before[0] + 45,
        before[1] + usage["prompt_tokens_details"]["cached_tokens"],
    ]


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({}, None),
        ({"stream": True}, None),
        ({"messages": [{"role": "secret"}]}, "messages[0].role"),
        ({"top_p": 2}, "top_p"),
        ({"logit_bias": {" secret": "secret"}}, "logit_bias"),
    ],
)
def test_a_chat_is_logged_as_one_with_its_id(front, last_request, changes, field):
    body = {"messages": [{"role": "user", "content": "secret"}], "max_tokens": 1, **changes}
    with closing(Http(front.url).send("POST", CHAT, body)) as connection:
        response = connection.getresponse()
        request_id, text = response.getheader("x-request-id"), response.read().decode()
    message, logged, span = last_request()
    assert (message, logged.get("field")) == ("chat", field)
    assert request_id.startswith("chatcmpl-")
    assert request_id == logged["id"] == span["gen_ai.response.id"]
    assert field or f'"id":"{request_id}"' in text
    assert "secret" not in str([logged, dict(span)])


@pytest.mark.parametrize("date", ["2026-01-01", "today"])
def test_over_grpc_the_id_is_metadata(front, last_request, date):
    prompt = encode_prompt([{"role": "user", "content": "a"}], "")
    prompt.chat.date = date
    request = generation_pb2.GenerateRequest(
        prompts=[prompt], parameters=encode_parameters({"max_tokens": 1})
    )
    with grpc.insecure_channel(front.address) as channel:
        call = generation_pb2_grpc.GenerationServiceStub(channel).Generate.future(request)
        assert (call.exception() is None) == (date != "today")
        message, logged, _ = last_request()
        assert message == "chat"
        for metadata in (call.initial_metadata(), call.trailing_metadata()):
            assert dict(metadata)["x-request-id"] == logged["id"]


@pytest.mark.parametrize("fault", ["No space left", "No such file"])
def test_it_is_not_ready_while_receipts_cannot_be_stored(services, target, tmp_path, fault):
    path = tmp_path / "folder" / "receipts.jsonl"
    path.parent.mkdir()
    front = services.serve(target, http=True, settings={"receipts": path})
    path.unlink()
    path.symlink_to("/dev/full" if fault == "No space left" else tmp_path / "gone" / "file")
    wait_until(lambda: health(front.address) == "NOT_SERVING")
    status, reply = Http(front.url).call("GET", "/ready")
    assert status == 503
    assert f"receipt could not be stored: {fault}" in reply["error"]["message"]
    with pytest.raises(RequestError, match=fault):
        front.client.generate("Hi", max_tokens=3)
    assert metric(front.url, "seedspec_batch_size_count") == 0

    path.unlink()
    wait_until(lambda: health(front.address) == "SERVING")
    assert Http(front.url).call("GET", "/ready")[0] == 200
    receipt = front.client.generate("Hi", max_tokens=3, return_receipt=True).receipt
    assert path.read_text() == receipt + "\n"
