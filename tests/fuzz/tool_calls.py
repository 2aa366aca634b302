"""The parser that takes tool calls out of a reply's text."""

import json
import re

from gateway.tools.styles import FIXED_STYLES, JsonArguments, JsonCall, atoms
from gateway.tools.writer import write_calls
from seedspec import Tool
from tests.fuzz import inputs
from tests.support.tools import CLOCK, SAMPLES, WEATHER, parse

_BODY = '{"name": "weather", "arguments": {"city": "</tool_call> }\\"", "days": [1.50, null]}}'
_BARE = '{"type": "function", "name": "clock", "parameters": {}}'
_NOTE = Tool("note", parameters={"properties": {"text": {"type": "string"}}})

STYLES = [*FIXED_STYLES, *(sample.style() for sample in SAMPLES.values())]
SEEDS = [
    text.encode()
    for text in (
        f"One moment.\n<tool_call>\n{_BODY}\n</tool_call>\n<tool_call>{_BARE}</tool_call> Done",
        f" {_BARE}; {_BODY}\n",
        f'<tool_call>{{oops}}</tool_call><tool_call>{{"name": "clock"}}</tool <tool_call>{_BARE}',
        r"""[clock(a=(.5, None,), b={1: '''x\x41\'\q'''}, c="\ud83d")]""",
        *(sample.reply for sample in SAMPLES.values()),
    )
]
_ATOMS = sorted({atom for sample in SAMPLES.values() for atom in atoms(sample.reply)})
WORDS = [*inputs.JSON_WORDS, b";", b" ", b"\n", _BARE.encode(), *(it.encode() for it in _ATOMS)]


def check(data):
    text, chance = data.decode(errors="replace"), inputs.chance_of(data)
    for style in [chance.choice(STYLES), *(it for it in STYLES if it.opener in text)]:
        content, calls = whole = parse(style, [text])
        assert parse(style, inputs.cut(text, chance)) == whole
        is_json = isinstance(style.syntax, JsonCall | JsonArguments)
        for name, arguments in calls:
            assert name in (WEATHER.name, CLOCK.name)
            assert arguments.startswith("{")
            assert not is_json or arguments in text or arguments == "{}"
        if not calls:
            assert content == text
        rest = iter(text)
        assert all(character in rest for character in content)  # it adds and reorders nothing

    # Any text is carried as an argument, less what would end it, and is kept before a call.
    style = chance.choice(STYLES)
    is_raw = getattr(style.syntax, "quote", "") or hasattr(style.syntax, "after_value")
    arguments = {"text": text.replace("<", "") if is_raw else text}
    lead = re.sub(r"[<\[]", "", text) if style.opener else ""
    written = lead + write_calls(style, [("note", arguments)])
    content, ((_, found),) = parse(style, inputs.cut(written, chance), [_NOTE])
    assert (content, json.loads(found)) == (lead.rstrip(" \t\r\n"), arguments)
