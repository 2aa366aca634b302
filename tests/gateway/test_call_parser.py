"""Reading tool calls out of text, however it is cut."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.tools.offer import ToolOffer
from gateway.tools.parser import CallParser
from gateway.tools.styles import LLAMA_3, TAGGED
from tests.support.tools import CLOCK, WEATHER

ARGUMENTS = '{"city":"</tool_call> }", "days": 1.50, "deep": {"name": [1e400]}}'
BODY = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
CALL = f"<tool_call>\n{BODY}\n</tool_call>"
BARE = f'{{"type": "function", "name": "weather", "parameters": {ARGUMENTS}}}'
ONE = [("weather", ARGUMENTS)]


def parse(style, pieces):
    parser = CallParser(ToolOffer([WEATHER, CLOCK], style, False, True), identity=0)
    fed = [*(parser.feed(piece, final=False) for piece in pieces), parser.feed("", final=True)]
    calls = [call for _, found in fed for call in found]
    assert len({call.id for call in calls}) == len(calls)
    return "".join(text for text, _ in fed), [(call.name, call.arguments) for call in calls]


@pytest.mark.parametrize(
    ("style", "text", "content", "calls"),
    [
        (TAGGED, CALL, "", ONE),
        (TAGGED, f"One moment;\n{CALL}\n{CALL}\n", "One moment;", ONE * 2),
        (TAGGED, f"{CALL} Done. ", " Done. ", ONE),
        (TAGGED, f"<tool_call>{BODY}", "", ONE),
        (TAGGED, '<tool_call>{"name": "clock"}</tool_call>', "", [("clock", "{}")]),
        (TAGGED, f"<tool_call>{{oops}}</tool_call> {CALL}", "<tool_call>{oops}</tool_call>", ONE),
        (LLAMA_3, BARE, "", ONE),
        (LLAMA_3, f"\n{BARE}; {BARE}\n", "", ONE * 2),
        (LLAMA_3, f"{BARE} Done.", " Done.", ONE),
    ],
)
def test_calls_are_found_with_their_arguments_as_written(style, text, content, calls):
    for size in (1, 2, 7, len(text)):
        pieces = [text[at : at + size] for at in range(0, len(text), size)]
        assert parse(style, pieces) == (content, calls)


@pytest.mark.parametrize(
    ("style", "text"),
    [
        (TAGGED, " a < b <tool \n"),
        (TAGGED, CALL[:40]),
        (TAGGED, CALL.replace("weather", "unheard_of")),
        (TAGGED, CALL.replace("1.50", "NaN")),
        (TAGGED, f"<tool_call>{BODY} and more</tool_call>"),
        (TAGGED, '<tool_call>{"name": ["clock"]}</tool_call>'),
        (TAGGED, '<tool_call>{"name": "clock", "arguments": 3}</tool_call>'),
        (TAGGED, '<tool_call>{"name":' + "[" * 1500),
        (TAGGED, '<tool_call>{"name": "clock", "arguments": {"a": %s}}' % ("[" * 600 + "]" * 600)),
        (LLAMA_3, ' {"answer": 42}'),
        (LLAMA_3, f"Like this: {BARE}"),
        (LLAMA_3, '{"name": "weather", "score": 3}'),
        (LLAMA_3, " \n"),
    ],
)
def test_what_is_no_call_stays_text(style, text):
    assert parse(style, [text]) == parse(style, text) == (text, [])


@given(
    style=st.sampled_from([TAGGED, LLAMA_3]),
    parts=st.lists(st.sampled_from([CALL, BARE, "<tool_call>", "<tool", "{", " ", ";", "a"])),
)
def test_the_cuts_change_nothing(style, parts):
    assert parse(style, parts) == parse(style, "".join(parts)) == parse(style, ["".join(parts)])


def test_text_before_a_call_is_not_held_back():
    parser = CallParser(ToolOffer([CLOCK], TAGGED, False, True), identity=0)
    assert parser.feed("Let me see. <tool", final=False) == ("Let me see.", [])


def test_text_after_a_malformed_call_is_not_held_back():
    parser = CallParser(ToolOffer([CLOCK], TAGGED, False, True), identity=0)
    assert parser.feed("<tool_call>{oops} So", final=False) == ("<tool_call>{oops} So", [])


def test_a_long_call_is_not_decoded_again_for_each_piece(monkeypatch):
    decode, lengths = json.JSONDecoder.raw_decode, []

    def counted(decoder, text, start):
        lengths.append(len(text) - start)
        return decode(decoder, text, start)

    monkeypatch.setattr(json.JSONDecoder, "raw_decode", counted)
    arguments = json.dumps({"rows": [{"a": "}"}] * 100})
    text = f'<tool_call>{{"name": "clock", "arguments": {arguments}}}'
    assert parse(TAGGED, text) == ("", [("clock", arguments)])
    assert sum(lengths) < 10 * len(text)
