"""Finds a style in what a template tells the model, for one that never renders a call."""

import re

from gateway.tools.layouts import style_with
from gateway.tools.probes import FIRST, SECOND
from gateway.tools.styles import TAG, CallStyle, JsonCall, LiteralArguments, Syntax, XmlArguments

_TAG = f"(?:{TAG.pattern})"
_OPENING = rf"(?:(?!</){_TAG}\s*)?"
_CLOSING = rf"(?:\s*{_TAG})?"
_KEY = r"""["'](?:name|(?P<{}>arguments|parameters))["']\s*:"""
_JSON = re.compile(
    rf"(?P<head>{_OPENING})(?P<list>\[\s*)?\{{\s*{_KEY.format('first')}[^\n]*?,\s*"
    rf"{_KEY.format('second')}(?:[^{{}}\n]|\{{[^{{}}\n]*\}})*\}}(?:[\s,.]*\])?(?P<tail>{_CLOSING})"
)
_JSON_LIST = re.compile(rf"({_TAG}) followed by a JSON list")
_XML = re.compile(
    rf'(?P<head>{_OPENING}<(?P<call>\w+)(?:=| name="))[^<>"]+(?P<neck>"?>)'
    r'(?P<key>\s*<(?P<parameter>\w+)(?:=| name="))[^<>"]+(?P<value>"?>\n?)'
    rf"[^<]*?(?P<end>\n?</(?P=parameter)>).*?(?P<tail>\s*</(?P=call)>{_CLOSING})",
    re.DOTALL,
)
_PYTHON = re.compile(rf"(?P<head>{_OPENING})\[\w+\(\w+ ?=[^\]\n]*\](?P<tail>{_CLOSING})")


def read_instructions(text: str) -> CallStyle | None:
    """Returns the style of the example of a call in a prompt that shows the probe's tools."""
    for found in _JSON.finditer(text):
        key = found["first"] or found["second"]
        if key and FIRST not in found[0] and SECOND not in found[0]:  # no tool's own definition
            return _style(
                JsonCall(arguments_key=key), *_markers(found), is_list=bool(found["list"])
            )
    if example := _XML.search(text):
        syntax = XmlArguments(example["key"], example["value"], example["value"], example["end"])
        head, tail = example["head"], example["tail"]
        return style_with(syntax, head, example["neck"], f"{tail}\n{head}", tail)
    if example := _PYTHON.search(text):
        return _style(LiteralArguments(), *_markers(example), is_list=True)
    if example := _JSON_LIST.search(text):
        return _style(JsonCall(), example[1], "", is_list=True)
    return None


def _markers(example: re.Match[str]) -> tuple[str, str]:
    """Returns the markers around an example. A tag after one that has none is not its own."""
    return example["head"], example["tail"] if example["head"] else ""


def _style(syntax: Syntax, head: str, tail: str, is_list: bool) -> CallStyle | None:
    if is_list:
        return style_with(syntax, f"{head}[", "", ", ", f"]{tail}")
    return style_with(syntax, head, "", f"{tail}\n{head}" if head else None, tail)
