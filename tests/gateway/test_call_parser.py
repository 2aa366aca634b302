"""Reading tool calls out of text, however it is cut."""

import json
import random

import pytest

from gateway.tools.calls import Calls
from gateway.tools.cursor import Cursor
from gateway.tools.offer import ToolOffer
from gateway.tools.parser import CallParser
from gateway.tools.styles import FIXED_STYLES, LLAMA_3, TAGGED, atoms
from gateway.tools.writer import write_calls
from seedspec import Tool
from tests.support.tools import CLOCK, OSLO, SAMPLES, WEATHER, parse

ARGUMENTS = '{"city":"</tool_call> }", "days": 1.50, "deep": {"name": [1e400]}}'
BODY = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
CALL = f"<tool_call>\n{BODY}\n</tool_call>"
BARE = f'{{"type": "function", "name": "weather", "parameters": {ARGUMENTS}}}'
ONE = [("weather", ARGUMENTS)]
STYLES = {it.name: it for it in FIXED_STYLES} | {name: it.style() for name, it in SAMPLES.items()}
NOTE = Tool("note", parameters={"properties": {"text": {"type": "string"}}})


def read(style, text, tools=(WEATHER, CLOCK)):
    whole = parse(style, [text], tools)
    assert parse(style, text, tools) == whole
    return whole


@pytest.mark.parametrize(
    ("style", "text", "content", "calls"),
    [
        (TAGGED, CALL, "", ONE),
        (TAGGED, f"One moment;\n{CALL}\n{CALL}\n", "One moment;", ONE * 2),
        (TAGGED, f"{CALL} Done. ", " Done. ", ONE),
        (TAGGED, f"<tool_call>{BODY}", "", ONE),
        (TAGGED, '<tool_call>{"name": "clock"}</tool_call>', "", [("clock", "{}")]),
        (TAGGED, f"<tool_call>{{oops}}</tool_call> {CALL}", "<tool_call>{oops}</tool_call>", ONE),
        (TAGGED, f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "weather"}}</tool', "", ONE),
        (STYLES["mistral list"], f'[TOOL_CALLS] [{BODY[:-1]}, "id": "a"}} ]', "", ONE),
        (STYLES["parameters"], CALL, "", ONE),  # its template has <tool_call>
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
        (TAGGED, '<tool_call>{"name": "clock"} and more'),
        (STYLES["python"], "[weather is fine]"),
        (STYLES["python"], "[1, 2]"),
        (STYLES["pairs"], "<tool_call>weather"),
        (STYLES["pairs"], "<tool_call>weather2</tool_call>"),
        (STYLES["mistral"], "[TOOL_CALLS]weather[ARGS]"),
        (TAGGED, CALL.replace("weather", "unheard_of")),
        (TAGGED, '<tool_call>{"name": ["clock"]}</tool_call>'),
        (TAGGED, '<tool_call>{"name": "clock", "arguments": 3}</tool_call>'),
        (TAGGED, '<tool_call>{"name":' + "[" * 1500),
        (LLAMA_3, ' {"answer": 42}'),
        (LLAMA_3, f"Like this: {BARE}"),
        (LLAMA_3, '{"name": "weather", "score": 3}'),
        (LLAMA_3, " \n"),
        (LLAMA_3, f"\xa0{BARE}"),
    ],
)
def test_what_is_no_call_stays_text(style, text):
    assert parse(style, [text]) == parse(style, text) == (text, [])


@pytest.mark.parametrize("name", SAMPLES)
def test_each_style_is_read(name):
    style, reply = STYLES[name], SAMPLES[name].reply
    calls = [("weather", OSLO), ("clock", "{}")]
    assert read(style, reply) == ("", calls)
    if style.opener:
        assert read(style, f"Wait.\n{reply} Done.") == ("Wait. Done.", calls)


@pytest.mark.parametrize(
    ("style", "text", "content", "arguments"),
    [
        ("tagged", CALL.replace("1.50", "NaN"), "", ARGUMENTS.replace("1.50", "NaN")),
        ("tagged", f"<tool_call>{BODY} and more</tool_call>", " and more</tool_call>", ARGUMENTS),
        (
            "tagged",
            '<tool_call>{"name": "weather", "arguments": {"a": 1</tool_call>!',
            "!",
            '{"a": 1',
        ),
        ("python", "[weather(days=2 * 3)]", "* 3)]", '{"days": 2'),
        (
            "pairs",
            "<tool_call>weather<arg_key>days</arg_key>oops",
            "<arg_key>days</arg_key>oops",
            "{",
        ),
    ],
)
def test_a_call_that_goes_wrong_stays_a_call(style, text, content, arguments):
    assert read(STYLES[style], text) == (content, [("weather", arguments)])


@pytest.mark.parametrize("name", STYLES)
def test_a_reply_that_is_cut_is_text_until_the_arguments_open_and_then_a_call(name):
    text = write_calls(STYLES[name], [("note", {"text": "Oslo", "more": "on"})])
    outcomes = [parse(STYLES[name], [text[:end]], [NOTE]) for end in range(len(text) + 1)]
    opened = next(end for end, (_, calls) in enumerate(outcomes) if calls)
    assert text.index("note") + 4 < opened <= text.index("text") + 1
    assert outcomes[:opened] == [(text[:end], []) for end in range(opened)]
    assert all(content == "" and len(calls) == 1 for content, calls in outcomes[opened:])
    assert outcomes[text.index("slo")][1] == [("note", '{"text": "O')]


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "12", '"12"'),
        ({"type": "string"}, '\n a "b" \\n <\n', r'"\n a \"b\" \\n <\n"'),
        ({"type": "number"}, "1.50", "1.50"),
        ({"type": "integer"}, "many", '"many"'),
        ({"type": "boolean"}, "True", "true"),
        ({"type": "array"}, "[True, 'x', \"</parameter>\"]", '[true, "x", "</parameter>"]'),
        ({"type": ["string", "null"]}, "None", "null"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", '"12"'),
        ({"enum": ["1", "2"]}, "1", '"1"'),
        ({"$ref": "#/$defs/code"}, "007", '"007"'),
        ({"$ref": "#/$defs/code"}, "7", '"7"'),
        ({"$ref": "#/properties/a"}, "7", "7"),
        ({}, '{"b": 1.0}', '{"b": 1.0}'),
        ({}, "[INFO] up", '"[INFO] up"'),
        ({"type": [{}], "anyOf": 3}, "7 up", '"7 up"'),
    ],
)
def test_xml_values_are_typed_by_the_schema(schema, text, expected):
    tool = Tool(
        "f", parameters={"properties": {"a": schema}, "$defs": {"code": {"type": "string"}}}
    )
    reply = write_calls(STYLES["parameters"], [("f", {"a": text})])
    assert read(STYLES["parameters"], reply, [tool]) == ("", [("f", f'{{"a": {expected}}}')])


def test_python_values_mean_what_they_do_in_python():
    source = r"""a=(.5, -1e3, None,), b={'k': [True], "": ''}, c='\x41\'\u00e9\n', d='''it's''',"""
    ((_, arguments),) = read(STYLES["python"], f"[clock({source})]")[1]
    expected = {"a": [0.5, -1e3, None], "b": {"k": [True], "": ""}, "c": "A'é\n", "d": "it's"}
    assert json.loads(arguments) == expected


@pytest.mark.parametrize("name", STYLES)
def test_the_cuts_change_nothing(name):
    style, chance = STYLES[name], random.Random(name)
    arguments = {"city": 'a"\\', "days": [1.5, {"b": None}], "other": [3]}
    reply = write_calls(style, [("weather", arguments), ("clock", {})])
    words, num_calls = [*atoms(reply), *" \n;'\\", reply], 0
    for _ in range(100):
        text = reply
        for _ in range(chance.randrange(4)):
            at = chance.randrange(len(text) + 1)
            text = text[:at] + chance.choice(words) + text[at + chance.randrange(6) :]
        text = text[: chance.choice([None, chance.randrange(len(text))])]
        whole, cut = read(style, text), chance.randrange(len(text) + 1)
        assert parse(style, [text[:cut], text[cut:]]) == whole
        num_calls += len(whole[1])
    assert num_calls > 30


@pytest.mark.parametrize("name", STYLES)
@pytest.mark.parametrize(
    ("kind", "value"), [("string", "a" * 99), (["string", "null"], "a " * 50), ("array", [1] * 33)]
)
def test_arguments_are_given_as_they_arrive(name, kind, value):
    tool, calls = Tool("f", parameters={"properties": {"v": {"type": kind}}}), Calls(0)
    parser = CallParser(ToolOffer([tool], STYLES[name], False, True), calls)
    deltas = []
    for character in write_calls(STYLES[name], [("f", {"v": value})]):
        parser.feed(character, final=False)
        deltas += calls.take()[0]
    assert max(len(delta.arguments) for delta in deltas) < 12
    assert json.loads("".join(delta.arguments for delta in deltas)) == {"v": value}


@pytest.mark.parametrize(
    ("text", "released"),
    [("Let me see. <tool", "Let me see."), ("<tool_call>{oops} So", "<tool_call>{oops} So")],
)
def test_text_that_is_no_call_is_not_held_back(text, released):
    parser = CallParser(ToolOffer([CLOCK], TAGGED, False, True), Calls(0))
    assert parser.feed(text, final=False) == released


@pytest.mark.parametrize(
    ("style", "start", "repeated"),
    [
        ("tagged", "", " "),
        ("tagged", '<tool_call>{"a": "', "<tool_call>"),
        ("tagged", "", '<tool_call>{"a": ["'),
        ("tagged", "", '<tool_call>{"a": [\\"'),
        ("tagged", '<tool_call>{"arguments": {"a": "', "word "),
        ("tagged", '<tool_call>{"name": "clock", "arguments": {"a": ', "["),
        ("pairs", "<tool_call>clock<arg_key>a</arg_key><arg_value>", "1"),
        ("pairs", "<tool_call>clock<arg_key>a</arg_key><arg_value>[", "1,"),
        ("python", "[clock(a=", "["),
    ],
)
def test_no_text_is_copied_or_read_again_and_again(monkeypatch, style, start, repeated):
    handled, add, skip = [], Cursor.add, Cursor.skip

    def counted_add(cursor, text, final):
        add(cursor, text, final)
        handled.append(len(cursor._text))

    monkeypatch.setattr(Cursor, "add", counted_add)
    monkeypatch.setattr(Cursor, "skip", lambda it, count: handled.append(count) or skip(it, count))
    text = start + repeated * 300
    parse(STYLES[style], text)
    assert sum(handled) < 20 * len(text)
