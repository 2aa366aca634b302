"""A batch's input lines, and its stored rows."""

import io
import json
from contextlib import suppress

from seedspec import InvalidRequestError, SeedspecError
from seedspec.transport.strict_json import parse_object
from seedspec_cli.batch.lines import read_line
from seedspec_cli.batch.rows import RowFile
from tests.fuzz import inputs

_CALL = {"id": "1", "function": {"name": "clock", "arguments": "{}"}}
_CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "a"},
        {"role": "assistant", "tool_calls": [_CALL]},
        {"role": "tool", "content": "Noon", "tool_call_id": "1"},
    ],
    "tools": [{"type": "function", "function": {"name": "clock", "parameters": {}}}],
    "tool_choice": {"type": "function", "function": {"name": "clock"}},
    **{"date": "2030-01-02", "logprobs": True, "top_logprobs": 2, "max_completion_tokens": 3},
}
_LINES = [
    {"id": 1, "prompt": "Hi", "seed": 7.0, "top_k": 3, "min_tokens": 1, "metadata": {"a": [1]}},
    {"prompt": [[1, 2.0]], "logit_bias": {"5": 1}, "stop": ["a"], "stop_token_ids": [2], "n": 2},
    {"prompt": "Hi", "logprobs": 1, "temperature": 0.5, "guided_choice": ["a"], "model": "m"},
    {"prompt": ["a"], "response_format": {"type": "json_schema", "json_schema": {"schema": {}}}},
    {"prompt": "Hi", "structured_outputs": {"json": "{}"}, "logprobs_mode": "raw", "priority": 1},
    {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": _CHAT},
]
_ROW = b'{"batch_version":1,"index":0,"run_seed":9,"choices":[{"text":"a"}]}\n'

SEEDS = [*(json.dumps(line).encode() for line in _LINES), _ROW * 2 + _ROW[:30] + b"\0\0"]
WORDS = [*inputs.JSON_WORDS, b'"body"', b'"url"', b'"messages"', b'"prompt"', b'{"batch_version":']


def check(data):
    text, chance = inputs.text_of(data), inputs.chance_of(data)
    opening = chance.choice([None, None, [{"role": "system", "content": "Be brief"}]])
    _check_line(text, opening)
    with suppress(InvalidRequestError):
        _check_line(json.dumps(inputs.with_odd_value(parse_object(text, ""), chance)), opening)
    _check_rows(data, chance)


def _check_line(text, opening):
    defaults = {"max_tokens": 5, "top_p": None}
    try:
        line = read_line(text, defaults, opening)
    except InvalidRequestError as error:
        inputs.assert_is_one_harmless_line(error)
        return
    # A line that passes the check must not fail when its turn comes, nor depend on its spelling.
    members = dict(reversed(json.loads(text).items()))
    respelt = json.dumps(members, ensure_ascii=False, separators=(" , ", " : "))
    assert line.digest() == read_line(respelt, defaults, opening).digest()

    rows = RowFile(io.BytesIO())
    rows.append(line.labels)
    (stored,) = rows.stored()
    assert stored == {"batch_version": 1, **{it: members[it] for it in line.labels}}


def _check_rows(data, chance):
    """Only a torn last row is ever removed, and a cut anywhere loses no row before it."""
    if (kept := _kept(data)) is not None:
        assert kept == data[: data.rfind(b"\n") + 1]
        part = kept[: chance.randint(0, len(kept))]
        assert _kept(part + b"\0" * chance.choice([0, 1, 40])) == part[: part.rfind(b"\n") + 1]


def _kept(data):
    rows = RowFile(file := io.BytesIO(data))
    try:
        assert sum(1 for _ in rows.stored()) == data.count(b"\n")
    except SeedspecError as error:
        inputs.assert_is_one_harmless_line(error)
        return None
    rows.cut_torn_row()
    return file.getvalue()
