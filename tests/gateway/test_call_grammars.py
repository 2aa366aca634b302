"""The grammars of calls: whatever one allows, the parser reads as calls that fit their schemas."""

import json
import random
from dataclasses import replace
from functools import cache

import jsonschema
import numpy as np
import pytest

from gateway.thinking.styles import STYLES, Thinking
from gateway.tools.grammar import calls_grammar
from gateway.tools.offer import ToolOffer
from gateway.tools.styles import BARE, LLAMA_3, TAGGED
from gateway.validation.grammars import Grammar, reply_grammar
from seedspec import InvalidRequestError, Tool
from seedspec.model.grammar import GrammarCompiler
from seedspec.model.token_bytes import TokenBytes
from tests.support.tokenizers import ids
from tests.support.tools import CLOCK, SAMPLES, WEATHER, parse

PROPERTIES = {
    "text": {"type": "string", "description": "Any"},
    "code": {"type": "string", "pattern": "^[0-9]{2}$"},
    "unit": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
    "on": {"type": "boolean"},
    "size": {"type": ["integer", "string"], "minimum": 10, "maximum": 11, "maxLength": 1},
    "a list": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
}
RICH = Tool(
    "weather2",
    parameters={
        "properties": PROPERTIES,
        "required": ["on"],
        "additionalProperties": False,
        "$defs": {"unit": {"enum": ["1", "1 <", "m'\"\\"]}},
    },
)
STRICT = [replace(WEATHER, strict=True), CLOCK]


@cache
def compiler(name):
    tokenizer = SAMPLES[name].tokenizer()
    return GrammarCompiler(TokenBytes(tokenizer), tokenizer.get_vocab_size())


def matcher_of(name, tools, required=False, several=True, answer=None, thinking=None):
    sample = SAMPLES[name]
    offer = ToolOffer(tools, sample.style(), required, several)
    grammar = reply_grammar(answer, offer, thinking, sample.special(), "tools")
    return compiler(name).new_matcher(grammar.source)


def allows(name, text, tokens=None, **options):
    matcher = matcher_of(name, **options)
    tokens = tokens or ids(text, SAMPLES[name].tokenizer())
    matcher.advance(tokens, len(tokens))
    return not matcher.has_failed and matcher.allowed()[1]


def drawn(name, matcher, chance):
    """Returns a text that the grammar allows. Where it is free, it leans to the style's markers."""
    sample, token_bytes, tokens = SAMPLES[name], compiler(name).token_bytes, []
    usual = ids(sample.reply, sample.tokenizer())
    closer = getattr(sample.style().syntax, "after_value", None)
    closer = closer or getattr(sample.style().syntax, "quote", "") or "'"
    pending = []
    while True:
        allowed, may_end = matcher.allowed()
        if may_end and (not allowed.any() or chance.random() < 0.7):
            return b"".join(token_bytes[it] for it in tokens).decode()
        if not pending and allowed.sum() > 100 and chance.random() < 0.3:
            pending = ids(chance.choice([closer, '"']), sample.tokenizer())
        token = pending.pop(0) if pending else chance.choice(usual)
        tokens.append(token if allowed[token] else int(chance.choice(np.flatnonzero(allowed))))
        matcher.advance(tokens, len(tokens))


@pytest.mark.parametrize("name", SAMPLES)
def test_forced_calls_are_read_back_and_fit_their_schemas(name):
    chance, keys = random.Random(0), set()
    for tools in [[WEATHER, CLOCK, RICH]] * 4 + [[RICH]] * 8:
        text = drawn(name, matcher_of(name, tools, required=True), chance)
        content, calls = parse(SAMPLES[name].style(), [text], tools, required=True)
        assert content == ""
        assert calls
        for called, arguments in calls:
            schema = next(tool.parameters for tool in tools if tool.name == called)
            jsonschema.validate(json.loads(arguments), schema or {"const": {}})
            keys |= json.loads(arguments).keys()
    assert len(keys) > 5


@pytest.mark.parametrize("name", SAMPLES)
def test_a_grammar_allows_what_the_model_would_write_and_no_more(name):
    reply, has_opener = SAMPLES[name].reply, bool(SAMPLES[name].style().opener)
    wrong = reply.replace("2", "7")
    assert allows(name, reply, tools=[WEATHER, CLOCK], required=True)
    assert not allows(name, "Hello", tools=[WEATHER, CLOCK], required=True)
    assert not allows(name, reply, tools=[WEATHER, CLOCK], several=False)
    assert allows(name, reply, tools=STRICT)
    assert allows(name, "It is <warm> [1].", tools=STRICT)
    assert not allows(name, wrong, tools=STRICT)
    assert allows(name, wrong, tools=[WEATHER, replace(CLOCK, strict=True)])
    if has_opener:
        assert allows(name, f"Wait <.\n{reply}", tools=STRICT)
        assert not allows(name, f"Wait <.\n{wrong}", tools=STRICT)
        assert not allows(name, "", tokens=ids(wrong), tools=STRICT)  # with its markers spelt out
        answer = Grammar("regex", "/yes/")
        outcomes = [allows(name, it, tools=STRICT, answer=answer) for it in (reply, "yes", "no")]
        assert outcomes == [True, True, False]


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("required", [False, True])
def test_calls_may_follow_thinking(name, required):
    options = {"tools": STRICT, "required": required}
    options["thinking"] = Thinking(STYLES["think"], "before", is_parsed=True)
    text = f"<think>Hm</think>\n\n{SAMPLES[name].reply}"
    assert allows(name, text, **options)
    assert not allows(name, text.replace("2", "7"), **options)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"anyOf": [{"required": ["a"]}]}, "anyOf among its outermost"),
        ({"properties": {"a": {"items": {"$ref": "#"}}}}, r"a \$ref that is not to"),
        ({"properties": {"a>": {}}}, "the property 'a>'"),
        ({"properties": []}, "properties that are no object"),
    ],
)
def test_a_schema_that_a_style_cannot_enforce_is_refused(schema, cause):
    with pytest.raises(InvalidRequestError, match=f"tools: the schema of f has {cause}"):
        matcher_of("parameters", [Tool("f", parameters=schema)], required=True)


def test_a_schema_that_multiplies_is_refused_before_it_is_written_out():
    properties = {f"a{index}": {"$ref": "#/$defs/long"} for index in range(5000)}
    schema = {"properties": properties, "$defs": {"long": {"enum": ["a" * 100_000]}}}
    with pytest.raises(InvalidRequestError, match="tools: their grammar is too large"):
        matcher_of("parameters", [Tool("f", parameters=schema)], required=True)


_OPTIONS = '{"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?"}'
_BODY = (
    'body: "{\\"name\\": \\"clock\\", \\"%s\\": " %%json '
    f'{{"type": "object", "additionalProperties": false, "x-guidance": {_OPTIONS}}} "}}"'
)


@pytest.mark.parametrize(
    ("style", "required", "expected"),
    [
        (BARE, True, f"calls\n{_BODY % 'arguments'}\ncalls: body"),
        (
            LLAMA_3,
            False,
            f"calls | TEXT\nTEXT: /\\s*([^{{\\s](?s:.*))?/\n{_BODY % 'parameters'}\ncalls: body",
        ),
        (
            TAGGED,
            False,
            'TEXT | lead opened_calls\nlead[lazy]: TEXT "<tool_call>"\nTEXT: /(?s:.*)/\n'
            f'{_BODY % "arguments"}\ncalls: "<tool_call>" opened_calls\n'
            'opened_calls: rest ("\\n" "<tool_call>" rest)*\nrest: "\\n" body "\\n" "</tool_call>"',
        ),
    ],
)
def test_the_fixed_styles_keep_their_released_grammars(style, required, expected):
    offer = ToolOffer([replace(CLOCK, strict=True)], style, required, True)
    assert calls_grammar(offer, None, SAMPLES["python"].special()) == expected
