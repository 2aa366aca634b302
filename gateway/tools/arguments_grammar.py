"""Writes the grammar of arguments that a style writes one by one, as XML's and Python's do."""

import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from gateway.text.lark import literal
from gateway.tools.rules import Rules
from gateway.tools.schemas import ANNOTATIONS, DEFINITIONS, Parameter, parameter_of
from gateway.tools.styles import LiteralArguments, XmlArguments
from gateway.tools.values import WORD
from gateway.tools.xml_arguments import KEY
from gateway.validation.json_schemas import json_rule
from seedspec.errors import InvalidRequestError, one_line

_UNENFORCEABLE = (
    *("$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const"),
    *("minProperties", "maxProperties", "patternProperties", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
)
_OUTER_REFERENCE = re.compile(r'"\$ref": "#(?!/\$defs/|/definitions/)')
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_-]{0,63}/"
_PYTHON_STRING = r"""/'([^'\\\n]|\\['"\\nrt])*'/"""
_PYTHON_CONSTANTS = {"boolean": ['"True"', '"False"'], "null": ['"None"']}
_ANY_TEXT = Parameter(frozenset(["string"]), is_plain=True, choices=None)


class ArgumentRules:
    """Holds one tool's arguments to its schema. They come in the schema's order.

    A string is written in the style's own way if it is free or one of a list. Any other value is
    JSON, which llguidance enforces and the parser reads in every style.
    """

    def __init__(
        self,
        rules: Rules,
        syntax: XmlArguments | LiteralArguments,
        name: str,
        schema: Mapping[str, Any],
    ) -> None:
        self._rules, self._syntax, self._name, self._schema = rules, syntax, name, schema

    def sequence(self) -> str:
        rules, syntax, schema = self._rules, self._syntax, self._schema
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)):
            self._refuse("properties that are no object, or a required that is no list")
        if keyword := next((it for it in _UNENFORCEABLE if it in schema), None):
            self._refuse(f"{keyword} among its outermost keywords")
        others = schema.get("additionalProperties", True)
        unlisted = {str(key): others for key in required if str(key) not in properties}
        separator = rules.text(syntax.separator) if isinstance(syntax, LiteralArguments) else ""
        if properties or unlisted or others is False:
            inner = self._in_order(properties | unlisted, set(map(str, required)), separator)
        elif schema.keys() & {"properties", "required"}:
            inner = ""
        elif isinstance(others, dict) and others.keys() - ANNOTATIONS:
            self._refuse("additionalProperties and no properties")
        else:
            argument = rules.add(self._any_argument())
            inner = f"({argument} ({separator} {argument})*)?"
        if isinstance(syntax, LiteralArguments):
            return f"{literal(syntax.opener)} {inner} {literal(syntax.closer)}"
        return inner

    def _in_order(self, properties: Mapping[str, Any], required: set[str], separator: str) -> str:
        """Returns the properties, of which those that are not required may be left out."""
        add = self._rules.add
        first = later = ""  # the arguments from some key on, with none before them and with some
        for key, schema in reversed([*properties.items()]):
            if schema is False and key not in required:
                continue
            argument = add(self._argument(key, schema))
            if key in required:
                first, later = add(f"{argument} {later}"), add(f"{separator} {argument} {later}")
            else:
                first = add(f"{argument} {later} | {first}" if first else f"{argument}?")
                later = add(f"({separator} {argument})? {later}")
        return first

    def _argument(self, key: str, schema: object) -> str:
        syntax, text = self._syntax, self._rules.text
        parameter = parameter_of(self._schema, key)
        constants = [
            it for kind in sorted(parameter.types) for it in _PYTHON_CONSTANTS.get(kind, ())
        ]
        is_free = parameter.is_plain and not re.search('"(enum|const|\\$ref)"', json.dumps(schema))
        values = constants if is_free else []
        if isinstance(syntax, LiteralArguments):
            values += [self._json(schema), *[self._quoted(parameter, syntax)] * parameter.is_text]
            name = key if key and WORD.fullmatch(key) else json.dumps(key, ensure_ascii=False)
            return f"{literal(name + syntax.assignment)} ({' | '.join(values)})"
        if not (KEY.fullmatch(key) and key == key.strip() and key.isprintable()):
            self._refuse(f"the property {one_line(key, 40)!r}")
        start, ways = syntax.before_key + key, []
        if parameter.is_text:
            ways = [
                f"{text(start + syntax.before_string)} {self._raw(parameter, syntax.after_value)}"
            ]
            values = ['"null"', '"None"'] * ("null" in parameter.types)
            if parameter.choices is None and syntax.before_string == syntax.before_other:
                values = []  # they are among the texts
        else:
            values.append(self._json(schema))
        if values:
            before, after = text(start + syntax.before_other), text(syntax.after_value)
            ways.append(f"{before} ({' | '.join(values)}) {after}")
        return " | ".join(ways)

    def _any_argument(self) -> str:
        syntax, text = self._syntax, self._rules.text
        if isinstance(syntax, LiteralArguments):
            values = [json_rule({}), self._quoted(_ANY_TEXT, syntax), '"True" | "False" | "None"']
            return f"{_ANY_KEY} {literal(syntax.assignment)} ({' | '.join(values)})"
        value = f"{text(syntax.before_string)} {self._raw(_ANY_TEXT, syntax.after_value)}"
        if syntax.before_other != syntax.before_string:
            value += f" | {text(syntax.before_other)} {json_rule({})} {text(syntax.after_value)}"
        return f"{text(syntax.before_key)} {_ANY_KEY} ({value})"

    def _quoted(self, parameter: Parameter, syntax: LiteralArguments) -> str:
        if syntax.quote:
            return f"{self._rules.text(syntax.quote)} {self._raw(parameter, syntax.quote)}"
        if parameter.choices is None:
            return _PYTHON_STRING
        return self._rules.add(" | ".join(literal(repr(it)) for it in parameter.choices), "CALL")

    def _raw(self, parameter: Parameter, end: str) -> str:
        """Returns a string without quotes or escapes, and the marker that ends it."""
        rules = self._rules
        if parameter.choices is None:
            return rules.through(end.strip())
        if any(end.strip() in str(it) for it in parameter.choices):
            self._refuse(f"a choice with {end.strip()} in it")
        # The marker's first text is a part of the terminal, or the lexer might take it for more of
        # a longer choice.
        start = rules.first_text(end)
        choices = rules.add(" | ".join(literal(f"{it}{start}") for it in parameter.choices), "CALL")
        return f"{choices} {rules.text(end.removeprefix(start))}"

    def _json(self, schema: object) -> str:
        inner = schema if isinstance(schema, dict) else {} if schema else {"enum": []}
        if '"$ref"' in json.dumps(inner):
            inner = {**{it: self._schema[it] for it in DEFINITIONS if it in self._schema}, **inner}
            if _OUTER_REFERENCE.search(json.dumps(inner)):
                self._refuse("a $ref that is not to $defs")
        return self._rules.add(json_rule(inner))

    def _refuse(self, what: str) -> NoReturn:
        problem = f"the schema of {self._name} has {what}, which this model's style cannot enforce"
        raise InvalidRequestError("tools", problem)
