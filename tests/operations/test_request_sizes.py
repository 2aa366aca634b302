"""A request that would parse to far more than its bytes is refused before it does."""

import json
import re
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from gateway.fronts.http.schemas import ChatBody, CompletionBody
from gateway.receipts.format import Receipt
from gateway.text.codec import TextCodec
from gateway.validation import sizes
from seedspec import Chat, InvalidRequestError, Tool
from seedspec.model.files import ModelFiles
from seedspec.transport.strict_json import parse_object
from tests.support.http import CHAT, COMPLETIONS, Http
from tests.support.validating import validate

EMPTIES = '{"a":[' + "[]," * 300_000 + "[]]}"
HELLO = {"role": "user", "content": "Hello"}


def test_too_many_values_are_refused_unparsed(front):
    call = {"function": {"name": "a", "arguments": '{"a":[' + "[]," * 100_000 + "[]]}"}}
    calls = {"role": "assistant", "tool_calls": [call] * 3}  # each alone would pass
    for path, body, refusal in [
        (COMPLETIONS, b'{"prompt":[' + b"1," * 4_000_000 + b"1]}", "body: .* 2359296 values"),
        (COMPLETIONS, EMPTIES.encode(), "body: .* 262144 objects"),
        (COMPLETIONS, EMPTIES.encode("utf-16"), "body: .* 262144 objects"),
        (COMPLETIONS, {"prompt": "a", "guided_json": EMPTIES}, "guided_json: .* 262144 objects"),
        (CHAT, {"messages": [calls]}, "messages: .* 262144 objects"),
    ]:
        status, reply = Http(front.url).call("POST", path, body)
        assert status == 400
        assert re.match(refusal, reply["error"]["message"])


def test_the_same_over_grpc(front):
    tool = Tool("a", parameters=json.loads(EMPTIES))
    receipt = json.loads(front.client.generate("a", max_tokens=1, return_receipt=True).receipt)
    receipt["parameters"]["json_schema"] = EMPTIES
    for send, refusal in [
        (lambda it: it.replay(receipt), "json_schema: .* 262144 objects"),
        (lambda it: it.generate("a", stop_token_ids=[1] * 2_400_000), "2359296 values"),
        (lambda it: it.generate("a", choice=[""] * 300_000), "262144 objects"),
        (lambda it: it.generate("a", json_schema=tool.parameters), "262144 objects"),
        (lambda it: it.generate(Chat([HELLO], tools=[tool])), "262144 objects"),
        (lambda it: it.replay(EMPTIES), "receipt: .* 262144 objects"),
    ]:
        with pytest.raises(InvalidRequestError, match=refusal):
            send(front.client)


TRICKY = st.text('"\\[{,:a\u5b22', max_size=6)
JSON = st.recursive(
    TRICKY | st.integers(),
    lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner),
    max_leaves=8,
)


def objects_in(value):
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return 1 + sum(map(objects_in, value)) if isinstance(value, list) else isinstance(value, str)


@settings(max_examples=50)
@given(JSON, st.sampled_from(["utf-8", "utf-16"]))
def test_objects_are_counted_exactly_whatever_the_strings_hold(value, encoding):
    text = json.dumps([value], ensure_ascii=False).encode(encoding)
    with mock.patch.object(sizes, "MAX_OBJECTS", objects_in([value])):
        sizes.check_json_size([text], "body")
        with pytest.raises(InvalidRequestError):
            sizes.check_json_size([text, "[]"], "body")


def test_a_long_wrong_list_costs_few_errors():
    many = [0.5] * 5000
    for schema, body in [
        *((CompletionBody, {it: many}) for it in ("prompt", "stop", "stop_token_ids")),
        *((ChatBody, {it: many}) for it in ("messages", "tools", "guided_choice")),
        (CompletionBody, {"prompt": [*[1] * 5000, "a"]}),
        (CompletionBody, {"prompt": [many]}),
        (Receipt, {"token_ids": many, "parameters": {"stop": many}}),
        (ChatBody, {"messages": [{"content": many, "tool_calls": many}]}),
        (ChatBody, dict.fromkeys(map(str, range(5000)), 1)),
    ]:
        with pytest.raises(ValidationError) as failure:
            schema.model_validate(body)
        assert failure.value.error_count() < 300


def test_a_text_far_past_the_context_is_not_all_tokenised(front):
    codec, model = (
        front.gateway.catalog.base.codec,
        mock.Mock(context_length=200_000, vocab_size=1000),
    )
    with mock.patch.object(codec, "encode", wraps=codec.encode) as encode:
        with pytest.raises(InvalidRequestError, match="context of 200000 tokens"):
            validate(["x y " * 300_000], {}, codec, model)
        assert sum(len(call.args[0]) for call in encode.call_args_list) < 300_000
    fits = " pizza" * 40_000  # it has more bytes than the context has tokens
    assert len(validate([fits], {}, codec, model).prompts[0].token_ids) == 40_001


def test_prompts_share_their_grammar(front):
    gateway = front.gateway
    request = validate(
        ["a", "b"], {"regex": "a" * 999}, gateway.catalog.base.codec, gateway.catalog.base.model
    )
    assert request.prompts[0].grammar.source is request.prompts[1].grammar.source


def test_the_grammars_of_a_request_are_bounded_together(front):
    codec = TextCodec(ModelFiles.locate(front.gateway.config.model), "{{ tools | tojson }}")
    chats = [Chat([HELLO], tools=[Tool(f"a{it}")], tool_choice="required") for it in range(9)]
    with mock.patch("gateway.validation.validate.MAX_GRAMMARS_BYTES", 1000):
        validate(chats[:1] * 9, {}, codec, front.gateway.catalog.base.model)
        with pytest.raises(InvalidRequestError, match="grammars have more than 1000 bytes"):
            validate(chats, {}, codec, front.gateway.catalog.base.model)


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ('{"metadata": {"score": NaN}}', r"metadata\.score is NaN"),
        ('{"a": [1, {"b": -Infinity}]}', r"a\[1\]\.b is Infinity"),
        ('{"\\u001b": 1e999}', r"\\x1b is Infinity"),
    ],
)
def test_a_number_that_json_lacks_is_named_by_its_place(text, place):
    with pytest.raises(InvalidRequestError, match=place):
        parse_object(text, "body")
