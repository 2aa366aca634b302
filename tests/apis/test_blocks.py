"""A reply's items and blocks are the same wherever its pieces were cut, and may be sent back."""

import json
from itertools import pairwise

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gateway.fronts.http.encoding import encode, encode_in_parts
from gateway.fronts.http.messages_api import inputs
from gateway.fronts.http.messages_api.requests import MESSAGES
from gateway.fronts.http.responses_api.requests import RESPONSES
from gateway.fronts.http.routes import Accepted
from gateway.replies.builder import ReplyBuilder
from seedspec import Completion, ModelInfo
from seedspec.types import TokenLogprobs
from seedspec.workers.messages import Verdict
from tests.apis.streams import message_from, response_from
from tests.support import thinking, tokenizers
from tests.support.validating import validate

MODEL = ModelInfo("toy", 10_000, 20_000, "print", {})
QUESTION = [{"role": "user", "content": "Hi"}]
CALL = '<tool_call>\n{"name": "clock", "arguments": {"zone": "東京"}}\n</tool_call>'
CHANNEL_CALL = "<|channel|>commentary to=functions.clock <|constrain|>json<|message|>"
NEXT = "<|end|><|start|>assistant"
PARTS = {
    "think": ["<think>so</think>", "<think>", "\n", "é東", "so", CALL, CALL[:50]],
    "channels": [
        f"<|channel|>analysis<|message|>so{NEXT}",
        f"<|channel|>final<|message|>é東{NEXT}",
        *(CHANNEL_CALL + it + NEXT for it in ('{"zone": "é"}', '{"a": 1, "b": oops}', "[1]", "")),
        CHANNEL_CALL + '{"a": [1, "unfinis',
    ],
}
_WHEN = {"created_at": 0, "completed_at": 0}


@pytest.fixture(scope="module")
def codecs(tmp_path_factory):
    def codec(template):
        return thinking.codec(tmp_path_factory.mktemp("text"), template)

    return {"think": codec(thinking.template()), "channels": codec(thinking.CHANNELS_TEMPLATE)}


class Exchange:
    """A request to a route, whose model writes the text, and then EOS unless it is cut short."""

    def __init__(self, route, codec, text, has_tools=True, is_cut_short=False, **fields):
        self._codec = codec
        self._tokens = codec.encode(text, add_special_tokens=False)
        self._tokens += [tokenizers.EOS] * (not is_cut_short)
        count = len(self._tokens)
        if route is RESPONSES:
            body = {"input": QUESTION, "max_output_tokens": count}
            tool = {"type": "function", "name": "clock"}
        else:
            body = {"messages": QUESTION, "max_tokens": count}
            tool = {"name": "clock", "input_schema": {}}
        self._asked = asked = route.translate({**body, "tools": [tool] * has_tools, **fields})
        parameters = {**asked.parameters, "seed": 1, "return_token_ids": True}
        self._request = validate(asked.prompts, parameters, codec, MODEL, parses_reasoning=True)

    def pieces(self, cuts=()):
        builder, count = ReplyBuilder(self._request, 0, self._codec, "print"), len(self._tokens)
        for start, end in pairwise([0, *sorted(it for it in cuts if 0 < it < count), count]):
            tokens = self._tokens[start:end]
            logprobs = [TokenLogprobs(it, -at) for at, it in enumerate(tokens, start)]
            yield builder.add([(Verdict(tokens, logprobs), ())])

    def parts(self):
        return list(self._renderer().whole([Completion.join(self.pieces())]))

    def whole(self):
        (reply,) = self.pieces()
        return json.loads(b"".join(self._renderer().whole([reply])))

    def events(self, cuts):
        renderer = self._renderer()

        def all_events():
            yield from renderer.opening_events()
            for piece in self.pieces(cuts):
                yield from renderer.piece_events(piece)
            yield from renderer.closing_events()

        return [
            json.loads(b"".join(encode_in_parts(it.data)) if it.is_long else encode(it.data))
            for it in all_events()
        ]

    def _renderer(self):
        return self._asked.make_renderer(Accepted("resp_1", self._request, MODEL, self._codec))


@st.composite
def replies(draw):
    style = draw(st.sampled_from(list(PARTS)))
    text = "".join(draw(st.lists(st.sampled_from(PARTS[style]), min_size=1, max_size=5)))
    cuts = draw(st.sets(st.integers(1, 250), max_size=12) | st.just(range(400)))
    return (
        style,
        text,
        cuts,
        {"has_tools": draw(st.integers(0, 3)) > 0, "is_cut_short": draw(st.booleans())},
    )


@settings(max_examples=60)
@given(replies(), st.booleans())
@example(("think", f"{CALL}so", (), {}), True)
def test_a_response_is_the_same_wherever_it_is_cut(codecs, reply, has_logprobs):
    style, text, cuts, options = reply
    include = ["message.output_text.logprobs"] * has_logprobs
    exchange = Exchange(RESPONSES, codecs[style], text, include=include, **options)
    whole, (said,) = exchange.whole(), exchange.pieces()
    assert response_from(exchange.events(cuts)) | _WHEN == whole | _WHEN

    parts = [part for item in whole["output"] for part in item.get("content", ())]
    logprobs = [entry["logprob"] for part in parts for entry in part.get("logprobs", ())]
    assert logprobs == [-at for at in range(len(said.token_ids) * has_logprobs)]
    if whole["output"]:
        (chat,) = RESPONSES.translate({"input": [*QUESTION, *whole["output"]]}).prompts
        _, back = chat.messages
        assert back["content"] == said.text
        assert back.get("reasoning_content", "") == said.reasoning_content
        assert tuple(back.get("tool_calls", ())) == said.tool_calls


@settings(max_examples=60)
@given(replies())
@example(("think", f"{CALL}so", (), {}))
def test_a_message_is_the_same_wherever_it_is_cut(codecs, reply):
    style, text, cuts, options = reply
    exchange = Exchange(MESSAGES, codecs[style], text, **options)
    whole, (said,) = exchange.whole(), exchange.pieces()
    assert message_from(exchange.events(cuts)) == whole

    turns = [*QUESTION, {"role": "assistant", "content": whole["content"]}, *QUESTION]
    (chat,) = MESSAGES.translate({"messages": turns, "max_tokens": 1}).prompts
    _, back, _ = chat.messages
    assert back["content"] == said.text
    assert back.get("reasoning_content", "") == said.reasoning_content
    assert [call.id for call in back.get("tool_calls", ())] == [it.id for it in said.tool_calls]


def test_thinking_comes_back_from_a_client_that_keeps_only_its_encrypted_content(codecs):
    include = ["reasoning.encrypted_content"]
    exchange = Exchange(RESPONSES, codecs["think"], "<think>so</think>Yes", include=include)
    thought, _ = response_from(exchange.events(range(9)))["output"]
    for encrypted, expected in [(thought["encrypted_content"], "so"), ("another server's", None)]:
        item = {"type": "reasoning", "summary": [], "encrypted_content": encrypted}
        (chat,) = RESPONSES.translate({"input": [item]}).prompts
        assert chat.messages[0].get("reasoning_content") == expected


def test_blocks_are_in_the_order_that_the_model_wrote_them(codecs):
    text = f"<think>so</think>First{CALL}{CALL}then"
    kinds = [it["type"] for it in Exchange(MESSAGES, codecs["think"], text).whole()["content"]]
    assert kinds == ["thinking", "text", "tool_use", "tool_use", "text"]
    kinds = [it["type"] for it in Exchange(RESPONSES, codecs["think"], text).whole()["output"]]
    assert kinds == ["reasoning", "message", "function_call", "function_call", "message"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"a": 1, "b": ["x", "unfinis', {"a": 1, "b": ["x"]}),
        ('{"a": 1, "b": oops, "c": 2}', {"a": 1}),
        ('{"a": 1, "b": NaN}', {"a": 1}),
        ('{"a": 1, "b": "\\ud800 "}', {"a": 1}),
        (' \n{"a": "\\ud83d\\ude00"}', {"a": "😀"}),
        ("[1]", {}),
        ("", {}),
    ],
)
def test_any_arguments_give_an_object_as_input(codecs, arguments, expected):
    exchange = Exchange(MESSAGES, codecs["channels"], CHANNEL_CALL + arguments, is_cut_short=True)
    for message in (exchange.whole(), message_from(exchange.events(range(200)))):
        assert [block["input"] for block in message["content"]] == [expected]
        assert message["stop_reason"] == "max_tokens"


def test_a_call_that_is_cut_short_is_an_incomplete_item(codecs):
    text = CHANNEL_CALL + '{"a": 1'
    response = Exchange(RESPONSES, codecs["channels"], text, is_cut_short=True).whole()
    assert [(it["arguments"], it["status"]) for it in response["output"]] == [
        ('{"a": 1', "incomplete")
    ]


def test_long_arguments_stream_and_are_parsed_in_linear_time(monkeypatch):
    lengths, parse = [], inputs.from_json

    def counting(text, **options):
        lengths.append(len(text))
        return parse(text, **options)

    monkeypatch.setattr(inputs, "from_json", counting)
    text, tool_input = json.dumps({"code": "x" * 100_000}), inputs.ToolInput()
    sent = [tool_input.feed(text[at : at + 4]) for at in range(0, len(text), 4)]
    assert "".join(sent) + tool_input.feed("", final=True) == text
    assert sum(map(bool, sent)) > 200
    assert sum(lengths) < 40 * len(text)


def test_a_long_reply_is_read_in_turns(codecs):
    parts = Exchange(MESSAGES, codecs["think"], "x" * 5000).parts()
    assert parts.index(b"{") >= 5000 // 256
