"""The Responses and Messages APIs through the services."""

import json
import logging
import urllib.request
from collections import Counter
from contextlib import closing

import openai
import pytest
from openai.types.responses import Response
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from gateway.observing import requests
from tests.apis.scripts import ANSWER, QUESTION, THOUGHT, weather_model
from tests.apis.streams import (
    COUNT,
    MESSAGES,
    OPENAI_EVENT,
    RESPONSES,
    events_of,
    message_from,
    read_events,
    response_from,
)
from tests.support import models
from tests.support.http import CHAT, Http
from tests.support.services import Services, wait_until
from tests.support.thinking import PARSED

HI = [{"role": "user", "content": "Hi"}]
OURS = {"seed": 5, "top_k": 40, "return_receipt": True, "return_token_ids": True}


def whole(http, path, **body):
    return http.post(path, **body)


def streamed(http, path, **body):
    add_up = response_from if path == RESPONSES else message_from
    return add_up(events_of(http, path, **body))


@pytest.fixture(params=[whole, streamed])
def send(request):
    return request.param


@pytest.fixture(scope="module")
def weather(tmp_path_factory):
    model = weather_model(tmp_path_factory.mktemp("weather"))
    with Services() as started:
        yield started.serve(model, model, http=True, settings=PARSED)


@pytest.mark.parametrize("scope", ["request", "prompt"])
def test_every_front_gives_the_same_bits_and_receipt(front, plain, send, scope):
    http, ours = Http(front.url), {**OURS, "seed_scope": scope}
    alone = plain.generate(HI, max_tokens=24, **ours)
    response = send(http, RESPONSES, input="Hi", max_output_tokens=24, **ours)
    message = send(http, MESSAGES, messages=HI, max_tokens=24, **ours)
    (choice,) = http.post(CHAT, messages=HI, max_tokens=24, **ours)["choices"]
    for reply in (response, message):
        assert reply["receipt"] == choice["receipt"] == json.loads(alone.receipt)
        assert (reply["seed"], reply["system_fingerprint"]) == (alone.seed, alone.fingerprint)
        assert reply["token_ids"] == list(alone.token_ids)
        assert reply["prompt_token_ids"] == list(alone.prompt_token_ids)
    assert front.client.replay(json.dumps(message["receipt"])).proved
    assert Response.model_validate(response, strict=True).output_text == alone.text
    assert message["content"] == [{"type": "text", "text": alone.text}]
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert (response["status"], message["stop_reason"]) == ("incomplete", "max_tokens")


def test_logprobs_are_the_chats(front, send):
    http, shared = Http(front.url), {"seed": 1, "top_logprobs": 3}
    (choice,) = http.post(CHAT, messages=HI, max_tokens=80, logprobs=True, **shared)["choices"]
    (item,) = send(http, RESPONSES, input="Hi", max_output_tokens=80, **shared)["output"]
    assert item["content"][0]["logprobs"] == choice["logprobs"]["content"]


def test_every_front_leaves_the_same_spans_metrics_and_log(services, target, monkeypatch, caplog):
    front = services.gateway(target, services.verifier(target, prefix_cache=False), http=True)
    caplog.set_level(logging.INFO, "gateway.observing")
    spans, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(requests, "tracer", provider.get_tracer("test"))

    def counts():
        families = front.gateway.metrics.registry.collect()
        return Counter(
            {
                (it.name, *it.labels.values()): it.value
                for family in families
                for it in family.samples
                if it.name == "seedspec_tokens_total"
                or (it.name.startswith("gen_ai") and it.name.endswith("_count"))
            }
        )

    def marks_of(call, *arguments, **body):
        before = counts()
        call(*arguments, seed=2, **body)
        wait_until(lambda: front.gateway.admission.is_idle and caplog.records)
        (record,) = caplog.records
        own = dict.fromkeys(["gen_ai.response.id", "id", "seconds", "trace_id", "span_id"])
        traced = [(it.name, {**it.attributes, **own}) for it in spans.get_finished_spans()]
        spans.clear()
        caplog.clear()
        return traced, counts() - before, record.getMessage(), record.fields | own

    http, expected = Http(front.url), marks_of(front.client.generate, HI, max_tokens=6)
    assert all(expected)
    assert marks_of(http.post, CHAT, messages=HI, max_tokens=6) == expected
    for send in (whole, streamed):
        assert marks_of(send, http, RESPONSES, input="Hi", max_output_tokens=6) == expected
        assert marks_of(send, http, MESSAGES, messages=HI, max_tokens=6) == expected


def test_usage_counts_the_prompt_and_its_cached_tokens(front, send):
    http, turns = Http(front.url), [{"role": "user", "content": f"{send.__name__} {'ab' * 40}"}]
    length = http.post(CHAT, messages=turns, max_tokens=1)["usage"]["prompt_tokens"]
    assert http.post(f"{COUNT}?beta=true", messages=turns) == {"input_tokens": length}
    openais = send(http, RESPONSES, input=turns, max_output_tokens=2)["usage"]
    cached = openais["input_tokens_details"]["cached_tokens"]
    assert (openais["input_tokens"], openais["total_tokens"]) == (length, length + 2)
    usage = send(http, f"{MESSAGES}?beta=true", messages=turns, max_tokens=2)["usage"]
    assert usage["cache_read_input_tokens"] == cached > 0
    assert (usage["input_tokens"], usage["output_tokens"]) == (length - cached, 2)


def test_a_prompt_that_is_longer_than_the_context_is_counted(front):
    def count(length):
        turns = [{"role": "user", "content": "x" * length}]
        return Http(front.url).post(COUNT, messages=turns)["input_tokens"]

    assert count(2000) == count(0) + 2000


@pytest.mark.parametrize("is_stream", [False, True])
def test_openais_client_runs_a_tool_loop(weather, is_stream):
    client = openai.OpenAI(base_url=f"{weather.url}/v1", api_key="unused", max_retries=0)
    tools = [{"type": "function", "name": "weather", "parameters": {}, "strict": False}]

    def create(items):
        body = {"model": weather.client.model().name, "input": items, "tools": tools}
        if not is_stream:
            return client.responses.create(**body)
        with client.responses.stream(**body) as stream:
            return stream.get_final_response()

    items = [{"role": "user", "content": QUESTION}]
    first = create(items)
    thought, call = first.output
    assert thought.content[0].text == THOUGHT
    assert first.usage.output_tokens_details.reasoning_tokens == len(THOUGHT)
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    second = create([*items, *(it.model_dump(by_alias=True) for it in first.output), result])
    assert (second.output_text, second.status) == (ANSWER, "completed")


def test_messages_run_a_tool_loop(weather, send):
    http, turns = Http(weather.url), [{"role": "user", "content": QUESTION}]
    body = {"tools": [{"name": "weather", "input_schema": {}}], "max_tokens": 90}
    first = send(http, MESSAGES, messages=turns, **body)
    thought, call = first["content"]
    assert (thought["thinking"], call["input"]) == (THOUGHT, {"city": "Oslo"})
    assert (first["stop_reason"], bool(thought["signature"])) == ("tool_use", True)
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "Rain"}
    turns += [
        {"role": "assistant", "content": first["content"]},
        {"role": "user", "content": [result]},
    ]

    def answer(**more):
        message = send(http, MESSAGES, messages=turns, **body, **more)
        return message["content"][-1]["text"], message["stop_reason"], message["stop_sequence"]

    assert answer() == (ANSWER, "end_turn", None)
    assert answer(stop_sequences=["x", " rains"]) == ("It", "stop_sequence", " rains")


def test_a_final_assistant_message_is_continued(front):
    def prompt(*more):
        body = {"messages": [*HI, *more], "max_tokens": 1, "return_token_ids": True}
        ids = Http(front.url).post(MESSAGES, **body)["prompt_token_ids"]
        return b"".join(front.gateway.catalog.base.codec.token_bytes[it] for it in ids)

    assert prompt({"role": "assistant", "content": "Well,"}) == prompt() + b" Well,"


def test_a_conversation_that_ends_in_a_call_is_not_continued(weather):
    call = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    http, turns = Http(weather.url), [*HI, {"role": "assistant", "content": [call]}]
    closed = http.post(COUNT, messages=turns, continue_final_message=False)
    assert http.post(COUNT, messages=turns) == closed


@pytest.mark.parametrize("path", [MESSAGES, COUNT])
def test_the_key_is_in_either_header(services, target, path):
    front = services.serve(target, http=True, settings={"api_keys": ["sesame"]})

    def outcome(headers, **more):
        body = json.dumps({"messages": HI, "max_tokens": 1, **more}).encode()
        try:
            response = urllib.request.urlopen(
                urllib.request.Request(front.url + path, body, headers)
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.load(response).get("error", {}).get("type")

    key = {"x-api-key": "sesame"}
    assert outcome(key) == outcome({"authorization": "Bearer sesame"}) == (200, None)
    assert outcome({}) == outcome({"x-api-key": "open"}) == (401, "authentication_error")
    assert outcome(key, model="claude") == (404, "not_found_error")
    assert Http(front.url).call("POST", RESPONSES, {"input": "Hi"})[0] == 401


@pytest.mark.parametrize("more", [{}, {"stream": True}, {"top_p": 2}])
def test_a_message_has_its_id_in_anthropics_header_too(front, more):
    body = {"messages": HI, "max_tokens": 1, "request_id": "7", **more}
    with closing(Http(front.url).send("POST", MESSAGES, body)) as connection:
        response = connection.getresponse()
        assert response.getheader("request-id") == response.getheader("x-request-id") == "msg_7"


def test_a_stream_that_fails_ends_in_its_apis_error(services, tmp_path):
    logits = models.bigram_logits({it: {3: 1.0} for it in range(models.VOCAB_SIZE)})
    model = models.bigram(tmp_path, logits, context=models.LONG + 100)
    verifier = services.verifier(model, kv_cache_tokens=3 * models.LONG)
    http = Http(services.gateway(model, verifier, wait=0, http=True).url)
    bodies = {RESPONSES: {"input": "Hi"}, MESSAGES: {"messages": HI, "max_tokens": models.LONG}}
    responses = [
        services.enter_context(
            closing(http.send("POST", path, {**body, "stream": True}))
        ).getresponse()
        for path, body in bodies.items()
    ]
    verifier.stop()
    openais, anthropics = map(read_events, responses)
    last = OPENAI_EVENT.validate_python(openais[-1], strict=True)
    assert (last.type, last.sequence_number) == ("error", len(openais) - 1)
    assert "verifier" in last.message == openais[-1]["error"]["message"]
    error = {"type": "overloaded_error", "message": last.message}
    assert anthropics[-1] == {"type": "error", "error": error}
