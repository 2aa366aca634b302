"""How a reply is read, wherever its tokens cut it, and that a worker counts its thinking alike."""

import json
import random
import re
from itertools import pairwise
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.replies.reader import ReplyReader
from seedspec import Chat, ModelInfo
from seedspec_engine.thinking import ThinkingCounter
from tests.support import thinking
from tests.support.tokenizers import EOS
from tests.support.tools import CLOCK
from tests.support.validating import validate

QUESTION = [{"role": "user", "content": "Hi"}]
CALL = '<tool_call>\n{"name": "clock", "arguments": {"zone": "東京"}}\n</tool_call>'
PARTS = ["<think>", "</think>", "</thi", "<", "\n", "\n\n", " ", "é東", "so", "END", CALL]
CHANNEL_PARTS = [
    *("<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<|start|>assistant"),
    '<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{"zone": "é"}',
    *("<|end|>", "<|en", "<|message|>", "é東", " ", "END"),
]


class AnyBytes:
    """A vocabulary in which a reply may be cut at any byte: its pieces get new ids as they come."""

    def __init__(self, usual):
        self._usual, self.pieces = usual, {}

    def id_of(self, piece):
        token = 10_000 + len(self.pieces)
        self.pieces[token] = piece
        return token

    def is_special(self, token):
        return self._usual.is_special(token)

    def __getitem__(self, token):
        return self.pieces[token] if token in self.pieces else self._usual[token]


@pytest.fixture(scope="module")
def codecs(tmp_path_factory):
    def codec(template):
        made = thinking.codec(tmp_path_factory.mktemp("text"), template)
        made.token_bytes = AnyBytes(made.token_bytes)
        return made

    templates = {
        "before": thinking.template(),
        "within": thinking.template(opens=True),
        "channels": thinking.CHANNELS_TEMPLATE,
    }
    return {name: codec(template) for name, template in templates.items()}


def request_for(codec, parsed=True, tools=(), **parameters):
    model = ModelInfo("toy", 10_000, 20_000, "", {})
    chat = Chat(QUESTION, tools=tools)
    return validate([chat], {"seed": 1, **parameters}, codec, model, parses_reasoning=parsed)


def tokens_of(codec, text, rng=None):
    """Its special tokens, and the bytes between them: whole, or cut at random."""
    tokens = []
    for part in codec.special.split(text):
        if isinstance(part, int):
            tokens.append(part)
            continue
        data, rate = part.encode(), rng.choice([0.1, 0.5, 1]) if rng else 0
        cuts = [0, *(at for at in range(1, len(data)) if rate and rng.random() < rate), len(data)]
        tokens += [codec.token_bytes.id_of(data[a:b]) for a, b in pairwise(cuts)]
    return tokens


def read(codec, request, tokens):
    reader, thoughts, texts, deltas, calls = ReplyReader(request, 0, codec), "", "", [], []
    for token in [*tokens, EOS]:
        thought, text = reader.read(token)
        thoughts, texts = thoughts + thought, texts + text
        new_deltas, new_calls = reader.calls.take()
        deltas += new_deltas
        calls += new_calls
        if reader.finish_reason:
            break
    for index, call in enumerate(calls):
        own = [delta for delta in deltas if delta.index == index]
        assert (own[0].id, own[0].name) == (call.id, call.name)
        assert "".join(delta.arguments for delta in own) == call.arguments
    json.dumps([thoughts, texts, [call.arguments for call in calls]], ensure_ascii=False).encode()
    assert {delta.index for delta in deltas} == set(range(len(calls)))
    return thoughts, texts, [(call.name, call.arguments) for call in calls], reader.finish_reason


def texts(parts):
    return st.lists(st.sampled_from(parts), max_size=12).map("".join)


@pytest.mark.parametrize("parsed", [True, False])
@pytest.mark.parametrize("phase", ["before", "within"])
@settings(max_examples=150)
@given(text=texts(PARTS), opens=st.booleans(), seed=st.integers(0, 99))
def test_a_reply_that_is_cut_at_any_byte_reads_as_it_does_whole(
    codecs, phase, parsed, text, opens, seed
):
    codec, text = codecs[phase], "<think>" * opens + text
    request = request_for(codec, parsed, [CLOCK], stop="END")
    whole = read(codec, request, tokens_of(codec, text))
    assert read(codec, request, tokens_of(codec, text, random.Random(seed))) == whole


@settings(max_examples=300)
@given(text=texts(CHANNEL_PARTS), seed=st.integers(0, 99))
def test_channels_that_are_cut_at_any_byte_read_as_they_do_whole(codecs, text, seed):
    codec = codecs["channels"]
    request = request_for(codec, tools=[CLOCK])
    whole = read(codec, request, tokens_of(codec, text))
    assert read(codec, request, tokens_of(codec, text, random.Random(seed))) == whole


@settings(max_examples=300)
@given(text=texts(PARTS), opens=st.booleans(), seed=st.integers(0, 99))
def test_thinking_is_what_stands_between_the_markers(codecs, text, opens, seed):
    codec, text = codecs["before"], "<think>" * opens + text
    found = re.fullmatch(r"[ \n]{0,2}<think>\n?(.*?)(?:\n?</think>\n{0,2}(.*))?", text, re.DOTALL)
    expected = (found[1], found[2] or "") if found else ("", text)
    tokens = tokens_of(codec, text, random.Random(seed))
    assert read(codec, request_for(codec), tokens)[:2] == expected
    assert read(codec, request_for(codec, False, [CLOCK]), tokens)[1] == text or CALL in text


@pytest.mark.parametrize("phase", ["before", "within"])
@settings(max_examples=200)
@given(text=texts(PARTS), opens=st.booleans(), seed=st.integers(0, 99), budget=st.integers(0, 9))
def test_a_worker_ends_the_thinking_that_the_gateway_reads(
    codecs, phase, text, opens, seed, budget
):
    """The counter is rolled back from a stray token before each real one."""
    codec, rng = codecs[phase], random.Random(seed)
    request = request_for(codec, thinking_token_budget=budget)
    counter = ThinkingCounter(request.prompts[0].thinking_budget, codec.token_bytes)
    reader, was_forced = ReplyReader(request, 0, codec), False
    wanted = tokens_of(codec, "<think>" * opens + text, rng) + tokens_of(codec, "x" * 300, rng)
    answer = ""
    for index, token in enumerate(wanted + tokens_of(codec, "x") * 30):
        if counter.forced_token is not None:
            token, was_forced = counter.forced_token, True
        counter.set_reply(index, tokens_of(codec, rng.choice(PARTS)) * 2)
        counter.set_reply(index, [token])
        answer += reader.read(token)[1]
    assert counter.is_over
    assert answer.endswith("x")
    assert reader.num_reasoning_tokens <= budget
    if was_forced and "<" not in text.replace("<think>", ""):  # or it was writing the closer itself
        assert reader.num_reasoning_tokens == budget


@pytest.mark.parametrize(
    ("text", "thought", "answer", "calls"),
    [
        ("<|channel|>final<|message|>Hi", "", "Hi", []),
        ('to=functions.clock<|message|>{"a<|start|>', "", "", [("clock", '{"a')]),
        ("to=functions.clock<|constrain|>json<|message|>{}", "", "", [("clock", "{}")]),
        ("No header", "", "No header", []),
        (
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
            "<|channel|>commentary<|message|>One moment<|end|><|start|>assistant"
            " to=functions.clock<|channel|>commentary json<|message|>{}",
            *("Hm", "One moment", [("clock", "{}")]),
        ),
        ("<|channel|>commentary to=functions.other<|message|>{}", "", "{}", []),
        ("<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|chan", "Hm", "", []),
    ],
)
def test_channels(codecs, text, thought, answer, calls):
    codec = codecs["channels"]
    request = request_for(codec, tools=[CLOCK])
    assert read(codec, request, tokens_of(codec, text))[:3] == (thought, answer, calls)


def test_a_call_in_unparsed_thinking_stays_text_as_it_was_written(codecs):
    codec, thought = codecs["before"], f"<think>\n{CALL}\n</think>"
    tokens = tokens_of(codec, f"{thought}\n\n{CALL}")
    _, text, calls, ending = read(codec, request_for(codec, False, [CLOCK]), tokens)
    assert (text, ending) == (thought, "tool_calls")
    assert [json.loads(arguments) for _, arguments in calls] == [{"zone": "東京"}]


def test_stop_strings_are_searched_for_special_tokens_once_in_a_request(codecs):
    """With a thousand special tokens that can take a second, and readers are made on the loop."""
    codec = codecs["before"]
    request = request_for(codec, False, stop=["b<|start|>"], n=2)
    tokens = tokens_of(codec, "ab<|start|>c")
    with mock.patch.object(codec.special, "split", side_effect=AssertionError):
        assert read(codec, request, tokens)[1] == "a"
