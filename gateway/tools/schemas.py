"""What a tool's schema says of each argument, for styles that write the arguments one by one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

TYPES = frozenset(["string", "number", "boolean", "null", "array", "object"])
DEFINITIONS = ("$defs", "definitions")
ANNOTATIONS = frozenset(
    "title description default examples deprecated readOnly writeOnly $comment $schema $id".split()  # noqa: SIM905
)
_MOST_BRANCHES = 64  # references may form a cycle, or multiply
_TYPE_OF = {str: "string", int: "number", float: "number", bool: "boolean", type(None): "null"}


@dataclass(frozen=True)
class Parameter:
    types: frozenset[str]  # that its value may have. Integers are numbers.
    is_plain: bool  # it has no constraint but its types and `choices`
    choices: tuple[object, ...] | None  # the strings that it may be, if they are listed

    @property
    def is_text(self) -> bool:
        """Whether a grammar can hold it to its schema when it is written without quotes."""
        return self.is_plain and self.types - {"null"} == {"string"}


def parameter_of(schema: Mapping[str, Any] | None, key: str) -> Parameter:
    """Describes one property of an object's schema, which may be malformed."""
    properties = (schema or {}).get("properties")
    pending = [properties.get(key) if isinstance(properties, dict) else None]
    types, is_plain, choices, is_open = set[str](), True, list[object](), False
    for count, branch in enumerate(pending):
        if count == _MOST_BRANCHES or not isinstance(branch, dict):
            return Parameter(TYPES, is_plain=False, choices=None)
        keywords = branch.keys() - ANNOTATIONS
        if not keywords & {"type", "enum", "const"} and (inner := [*_inner(branch, schema or {})]):
            pending += inner
            is_plain &= keywords in ({"$ref"}, {"anyOf"})
            continue
        is_plain &= keywords <= {"type", "enum"} or keywords <= {"type", "const"}
        allowed, listed = _types(branch), [branch["const"]] if "const" in branch else None
        if isinstance(listed := branch.get("enum", listed), list):
            allowed &= {_TYPE_OF.get(type(it), _container(it)) for it in listed}
            choices += [it for it in listed if isinstance(it, str) and "string" in allowed]
        else:
            is_open |= "string" in allowed
        types |= allowed
    return Parameter(frozenset(types), is_plain, None if is_open else tuple(choices))


def _container(value: object) -> str:
    return "array" if isinstance(value, list) else "object"


def _types(branch: Mapping[str, Any]) -> frozenset[str]:
    named = branch.get("type")
    names = map(str, named if isinstance(named, list) else [named])
    return TYPES & {"number" if name == "integer" else name for name in names} or TYPES


def _inner(branch: Mapping[str, Any], root: Mapping[str, Any]) -> Iterator[object]:
    """Yields the schemas that a branch refers to or combines."""
    if isinstance(reference := branch.get("$ref"), str):
        target: object = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        yield target
    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(branches := branch.get(keyword), list):
            yield from branches[: _MOST_BRANCHES + 1]
