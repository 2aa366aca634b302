"""The parser that takes tool calls out of a reply's text."""

import json
import re

from gateway.tools.offer import ToolOffer
from gateway.tools.parser import CallParser
from gateway.tools.styles import STYLES, TAGGED
from tests.fuzz import inputs
from tests.support.tools import CLOCK, WEATHER

_BODY = '{"name": "weather", "arguments": {"city": "</tool_call> }\\"", "days": [1.50, null]}}'
_BARE = '{"type": "function", "name": "clock", "parameters": {}}'

SEEDS = [
    text.encode()
    for text in (
        f"One moment.\n<tool_call>\n{_BODY}\n</tool_call>\n<tool_call>{_BARE}</tool_call> Done",
        f" {_BARE}; {_BODY}\n",
        f'<tool_call>{{oops}}</tool_call><tool_call>{{"name": "clock"}}</tool <tool_call>{_BARE}',
    )
]
WORDS = [*inputs.JSON_WORDS, b"<tool_call>", b"</tool_call>", b";", b" ", _BARE.encode()]


def check(data):
    text, chance = data.decode(errors="replace"), inputs.chance_of(data)
    for style in STYLES.values():
        content, calls = whole = _parse(style, [text])
        assert _parse(style, inputs.cut(text, chance)) == whole
        assert len({call.id for call in calls}) == len(calls)
        for call in calls:
            assert call.name in (WEATHER.name, CLOCK.name)
            assert isinstance(json.loads(call.arguments), dict)
            assert call.arguments in text or call.arguments == "{}"
        if not calls:
            assert content == text
        rest = iter(text)
        assert all(character in rest for character in content)  # it adds and reorders nothing

    # Any text is carried as an argument, and is kept before a call.
    arguments = json.dumps({"text": text}, ensure_ascii=False)
    lead = re.sub("[<{]", "", text)
    written = f'{lead}<tool_call>{{"name": "clock", "arguments": {arguments}}}</tool_call>'
    content, (call,) = _parse(TAGGED, inputs.cut(written, chance))
    assert (content, call.arguments) == (lead.rstrip(" \t\r\n"), arguments)


def _parse(style, pieces):
    parser = CallParser(ToolOffer([WEATHER, CLOCK], style, False, True), identity=0)
    fed = [*(parser.feed(piece, final=False) for piece in pieces), parser.feed("", final=True)]
    return "".join(text for text, _ in fed), [call for _, calls in fed for call in calls]
