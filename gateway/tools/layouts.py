"""Finds a style in the text that a template makes of the probe's calls."""

import json
import re
from dataclasses import replace

from gateway.tools.probes import ARGUMENTS, FIRST, SECOND
from gateway.tools.styles import (
    ID,
    TAG,
    CallStyle,
    JsonArguments,
    JsonCall,
    LiteralArguments,
    Syntax,
    XmlArguments,
)

_NAMES = {JsonCall: "json", JsonArguments: "json", XmlArguments: "xml", LiteralArguments: "python"}
_DECODER = json.JSONDecoder()
_NUMBER = re.compile(r"(?<=[\"':#])\d\b")  # of a call, among its turn's
_PAIRS = re.compile(
    "(?P<start>.*?)key_a(?P<before>.+?)value_a(?P<between>.+?)key_b(?P=before)value_b(?P=between)"
    "key_c(?P<before_other>.+?)7531",
    re.DOTALL,
)

_Found = tuple[int, int, Syntax, str]  # where a call starts and ends; its syntax; its neck


def read_layout(text: str) -> CallStyle | None:
    """Returns the style of a text that is the probe's first call, or both, and nothing else."""
    if text.count(FIRST) != 1 or not (first := _find_call(text, FIRST)):
        return None
    start, end, syntax, neck = first
    between = None
    if SECOND in text and (second := _find_call(text, SECOND)):
        between, end = _with_holes(text[end : second[0]]), second[1]
    return style_with(syntax, _with_holes(text[:start]), neck, between, _with_holes(text[end:]))


def style_with(
    syntax: Syntax, head: str, neck: str, between: str | None, tail: str
) -> CallStyle | None:
    """Returns the style with those parts, or None if its calls could not be told from prose."""
    head = head.lstrip()
    if tag := TAG.search(head):
        opener = head[: tag.end()]
    else:
        opener = "" if head.startswith(("[", "{")) else head.partition(ID)[0].rstrip("[{ \n")
    if ID in opener or not (isinstance(syntax, JsonCall) or re.search(r"[^\w\s]", head)):
        return None
    return CallStyle(_NAMES[type(syntax)], syntax, head, neck, between, tail.rstrip(), opener)


def _with_holes(text: str) -> str:
    return _NUMBER.sub(ID, text)


def _find_call(text: str, name: str) -> _Found | None:
    at = text.index(name)
    after = at + len(name)
    if found := _find_object(text, name, at):
        return found
    if (brace := text.find("{", after, text.find("key_a", after))) >= 0:
        value, end = _decode(text, brace)
        if value == ARGUMENTS:
            return at, end, JsonArguments(), _with_holes(text[after:brace])
    if not (pairs := _PAIRS.match(text, after)):
        return None
    return _find_literals(text, at, pairs) or _find_xml(text, at, pairs)


def _decode(text: str, start: int) -> tuple[object, int]:
    try:
        return _DECODER.raw_decode(text.replace(ID, "0"), start)
    except ValueError:
        return None, start


def _find_object(text: str, name: str, at: int) -> _Found | None:
    """Finds the innermost JSON object that has the name and the arguments as values."""
    for start in reversed([it.start() for it in re.finditer("{", text[:at])]):
        value, end = _decode(text, start)
        if isinstance(value, dict) and name in value.values() and ARGUMENTS in value.values():
            keys, values = [*value], [*value.values()]
            name_key, arguments_key = keys[values.index(name)], keys[values.index(ARGUMENTS)]
            is_first = keys.index(name_key) < keys.index(arguments_key)
            before = _with_holes(text[start:at]) if is_first else f'{{"{name_key}": "'
            return start, end, JsonCall(name_key, arguments_key, before), ""
    return None


def _find_literals(text: str, at: int, pairs: re.Match[str]) -> _Found | None:
    opener, assignment = pairs["start"].strip(), pairs["before_other"]
    quote = pairs["before"].removeprefix(assignment)
    if opener not in ("(", "{") or assignment.strip() not in ("=", ":"):
        return None
    syntax = LiteralArguments(
        opener, assignment, pairs["between"].removeprefix(quote), ")" if opener == "(" else "}"
    )
    end = text.find(syntax.closer, pairs.end()) + 1
    return at, end, replace(syntax, quote=quote if len(quote) > 1 else ""), ""


def _find_xml(text: str, at: int, pairs: re.Match[str]) -> _Found | None:
    between = pairs["between"]
    if not (tag := TAG.search(between)) or between[: tag.start()].strip():
        return None
    after_value, before_key = between[: tag.end()], between[tag.end() :]
    if not (before_key.strip() and pairs["start"].endswith(before_key.lstrip())):
        return None
    neck = pairs["start"].removesuffix(before_key).removesuffix(before_key.lstrip())
    syntax = XmlArguments(before_key, pairs["before"], pairs["before_other"], after_value)
    return at, pairs.end() + len(after_value), syntax, _with_holes(neck)
