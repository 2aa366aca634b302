"""Writes a JSON Schema as a part of a grammar."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from seedspec.model.grammar import MAX_GRAMMAR_BYTES

ANY_OBJECT = {"type": "object"}

# At most one space after a comma or a colon, and none elsewhere, so that a model can't spend its
# reply on whitespace. These replace any options in the schema, which could loosen it.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

# Those that llguidance enforces. It has one that is named "unknown".
_KNOWN_FORMATS = {
    "date-time",
    "date",
    "time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uri",
    "uuid",
    "unknown",
}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}
# The keywords that hold subschemas: one or a list of them, and then by name.
_APPLICATORS = (
    "allOf",
    "anyOf",
    "oneOf",
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
)
_APPLICATOR_MAPS = ("properties", "patternProperties")


def json_rule(schema: Mapping[str, Any]) -> str:
    """Returns the right-hand side of a rule for the JSON that follows the schema."""
    text = json.dumps({**schema, "x-guidance": _JSON_OPTIONS}, ensure_ascii=False)
    if len(text) <= MAX_GRAMMAR_BYTES:  # a longer one is about to be refused
        _Rewriter(copy := json.loads(text)).run()
        text = json.dumps(copy, ensure_ascii=False)
    return f"%json {text}"


class _Rewriter:
    """Rewrites, in place, what llguidance refuses but could enforce, or need not.

    It follows `$ref`s, and visits each subschema once. So data, and unused definitions, stay as
    they are, as does all that llguidance takes.
    """

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        # Each schema of names, and its rule, by its id: many objects may refer to one long enum.
        self._name_rules: dict[int, tuple[Any, dict[str, str] | None]] = {}
        self._added_key = "x-property-names"
        while self._added_key in root:
            self._added_key += "_"

    def run(self) -> None:
        pending: list[tuple[Any, bool]] = [(self._root, False)]
        seen, has_all_definitions = set(), False
        while pending:
            schema, is_draft_4 = pending.pop()
            if not isinstance(schema, dict) or id(schema) in seen:
                continue
            seen.add(id(schema))
            if isinstance(draft := schema.get("$schema"), str):
                is_draft_4 = "/draft-04/" in draft  # which has no propertyNames
            inner = list(_subschemas(schema, _APPLICATORS, _APPLICATOR_MAPS))
            if "$ref" in schema:
                inner.append(target := self._resolve(schema["$ref"]))
                if target is None and not has_all_definitions:  # it names an $anchor or an $id
                    inner += _subschemas(self._root, (), ("$defs", "definitions"))
                    has_all_definitions = True
            pending += ((each, is_draft_4) for each in inner)
            if _has_unknown_format(schema):
                del schema["format"]
            if "propertyNames" in schema and not is_draft_4:
                self._replace_property_names(schema)

    def _replace_property_names(self, schema: dict[str, Any]) -> None:
        names = schema["propertyNames"]
        if isinstance(names, dict) and names.keys() - _ANNOTATIONS == {"$ref"}:
            names = self._resolve(names["$ref"])
        if id(names) not in self._name_rules:
            self._name_rules[id(names)] = names, self._name_rule(names)
        _, rule = self._name_rules[id(names)]
        others = schema.get("allOf", [])
        if rule is not None and isinstance(others, list):
            del schema["propertyNames"]
            if rule:
                schema["allOf"] = [*others, rule]

    def _name_rule(self, names: Any) -> dict[str, str] | None:
        """Returns a schema for the objects that have only such names, or None if there is none."""
        if isinstance(names, bool):
            names = {} if names else {"enum": []}
        if not isinstance(names, dict) or names.get("type", "string") != "string":
            return None
        keywords = names.keys() - _ANNOTATIONS - {"type"}
        if _has_unknown_format(names):
            keywords.remove("format")
        if not keywords:
            return {}
        if keywords not in ({"enum"}, {"const"}):
            return None
        listed = names["enum"] if "enum" in names else [names["const"]]
        if not (isinstance(listed, list) and all(isinstance(it, str) for it in listed)):
            return None
        added = self._root.setdefault(self._added_key, [])
        added.append({"properties": dict.fromkeys(listed, True), "additionalProperties": False})
        return {"$ref": f"#/{self._added_key}/{len(added) - 1}"}

    def _resolve(self, reference: object) -> Any:
        """Returns what a JSON pointer within the schema points to. Otherwise it returns None."""
        if not isinstance(reference, str) or reference[:2] not in ("#", "#/"):
            return None
        target: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            try:
                target = target[int(key) if isinstance(target, list) else key]
            except (LookupError, TypeError, ValueError):
                return None
        return target


def _subschemas(
    schema: Mapping[str, Any], keywords: Iterable[str], map_keywords: Iterable[str]
) -> Iterator[Any]:
    for value in map(schema.get, keywords):
        yield from value if isinstance(value, list) else [value]
    for value in map(schema.get, map_keywords):
        if isinstance(value, dict):
            yield from value.values()


def _has_unknown_format(schema: Mapping[str, Any]) -> bool:
    """Returns whether a schema allows strings, of a format that llguidance has no pattern for."""
    name, types = schema.get("format"), schema.get("type", "string")
    allows_strings = "string" in (types if isinstance(types, list) else [types])
    return allows_strings and isinstance(name, str) and name not in _KNOWN_FORMATS
