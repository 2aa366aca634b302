"""Schemas as pydantic and zod write them. jsonschema says what each must allow."""

import enum
import json
import pathlib
from typing import Literal

import jsonschema
import pydantic
import pytest

from gateway.validation.json_schemas import json_rule
from seedspec.model.grammar import GrammarCompiler, GrammarError
from seedspec.model.token_bytes import TokenBytes
from tests.support.http import CHAT
from tests.support.tokenizers import TOKENIZER, VOCAB_SIZE, ids

COMPILER = GrammarCompiler(TokenBytes(TOKENIZER), VOCAB_SIZE)
PATH, NUMBER, AB = {"type": "string", "format": "path"}, {"type": "integer"}, {"enum": ["a", "b"]}
DRAFT_4 = "http://json-schema.org/draft-04/schema#"


class Colour(enum.StrEnum):
    a = "a"
    b = "b"


class Settings(pydantic.BaseModel):
    path: pathlib.Path
    data: bytes
    password: pydantic.SecretStr
    id: pydantic.UUID4
    blob: pydantic.Base64Str
    by_path: dict[pathlib.Path, int]
    by_colour: dict[Colour, int]
    by_literal: dict[Literal["a", "b"], pathlib.Path | None]


def allows(schema, value):
    matcher = COMPILER.new_matcher(f'start: {json_rule(schema)} "!"')
    tokens = ids(json.dumps(value) + "!")
    matcher.advance(tokens, len(tokens), float("inf"))
    return not matcher.has_failed and len(matcher.tokens) == len(tokens)


def record(names, **more):
    return {"type": "object", "propertyNames": names, "additionalProperties": NUMBER, **more}


VALUES = [
    *({}, {"a": 1}, {"b": 1}, {"c": 1}, {"a": "x"}, {"a": 1, "b": 2}, {"a": 1, "c": 2}),
    *({"a": {"b": 1}}, {"a": {"c": 1}}, {"a": {"a": {}}}, {"format": "path"}, {"format": 1}),
    *("x", 1, ["x"], [1], [{"a": 1}], [{"c": 1}]),
]


@pytest.mark.parametrize(
    "schema",
    [
        record({"type": "string"}),
        record(True),
        record(False),
        record({"format": "path", "title": "A path"}),
        record({"type": "string", **AB}),
        record(AB, required=["a", "b"]),
        record({"const": "b"}),
        record(AB, properties={"a": {"type": "string"}, "c": NUMBER}),
        record(AB, allOf=[{"required": ["a"]}]),
        record(AB, additionalProperties=False, patternProperties={"^[ac]$": NUMBER}),
        record(AB, additionalProperties={"$ref": "#"}),
        record({"$ref": "#/$defs/a~1b"}, **{"$defs": {"a/b": AB}}),
        {"propertyNames": AB},
        {"type": "array", "items": record(AB)},
        {"type": "array", "prefixItems": [PATH]},
        {"anyOf": [PATH, record(AB)]},
        {"type": ["string", "integer"], "format": "binary"},
        {"properties": {"format": PATH}, "required": ["format"]},
        {"$ref": "#/components/a", "components": {"a": PATH}},
        {"$ref": "#here", "$defs": {"a": {"$anchor": "here", **PATH}}},
    ],
    ids=lambda it: json.dumps(it)[:90],
)
def test_a_rewritten_schema_allows_what_it_should(schema):
    before = json.dumps(schema)
    valid = jsonschema.Draft202012Validator(schema).is_valid
    assert [it for it in VALUES if allows(schema, it)] == [it for it in VALUES if valid(it)]
    assert json.dumps(schema) == before


FORMATS = "date-time time date duration email hostname ipv4 ipv6 uuid uri"


@pytest.mark.parametrize(
    "schema",
    [
        {"anyOf": [{"type": "string", "format": it} for it in FORMATS.split()]},
        {"type": "integer", "format": "int32"},
        {"const": {"format": "path", "propertyNames": AB}},
        {"enum": [PATH], "default": PATH, "examples": [PATH]},
        {"properties": {"format": {"const": "path"}, "propertyNames": AB}},
        {"$defs": {"unused": record(AB)}},
        {"$schema": DRAFT_4, "properties": {"a": record(AB)}},  # it has no such keyword
    ],
    ids=range(7),
)
def test_a_schema_that_llguidance_takes_is_left_as_it_is(schema):
    COMPILER.new_matcher(f"start: %json {json.dumps(schema)}")
    assert json_rule(schema).startswith(f'%json {json.dumps(schema)[:-1]}, "x-guidance": ')


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (record({"pattern": "^a"}), "propertyNames"),
        (record({"format": "uuid"}), "propertyNames"),
        (record({**AB, "maxLength": 0}), "propertyNames"),
        (record({"enum": [1]}), "propertyNames"),
        (record({"type": "integer"}), "propertyNames"),
        (record({"$ref": "#/propertyNames"}), "propertyNames"),
        (record(AB, allOf=3), "propertyNames"),
        ({"items": PATH, "uniqueItems": True}, "uniqueItems"),
        ({"format": ["path"]}, "format"),
    ],
)
def test_what_cannot_be_enforced_is_named(schema, keyword):
    with pytest.raises(GrammarError, match=keyword):
        allows(schema, {})


def test_names_that_many_objects_share_are_written_once():
    names = {"enum": [f"name{it}" for it in range(50)]}
    uses = {f"use{it}": record({"$ref": "#/$defs/names"}) for it in range(50)}
    schema = {"properties": uses, "$defs": {"names": names}}
    assert len(json_rule(schema)) < 2 * len(json.dumps(schema))
    assert [allows(schema, {"use7": {it: 1}}) for it in ("name7", "use7")] == [True, False]


def test_a_pydantic_model_over_http(http):
    schema = Settings.model_json_schema()
    asked = {"type": "json_schema", "json_schema": {"schema": schema}}
    bias = {str(token): 6 for token in ids('"') + ids("}")}
    messages = [{"role": "user", "content": "Hi"}]
    body = http.post(CHAT, messages=messages, response_format=asked, seed=1, logit_bias=bias)
    jsonschema.validate(json.loads(body["choices"][0]["message"]["content"]), schema)
