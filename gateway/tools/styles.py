"""The ways in which models write calls.

Two calls are always: head, name, neck, arguments, between, name, neck, arguments, tail.
"""

import re
from dataclasses import dataclass

ID = "\0"  # stands in a style's text for a call's id or number, which the model makes up
TAG = re.compile(r"<[^<>\0]+>|\[/?[A-Z_]+\]")
_ATOM = re.compile(rf"{TAG.pattern}|\w+|\S")


@dataclass(frozen=True)
class JsonCall:
    """The whole call is a JSON object, with the name in it. Its members may come in any order."""

    name_key: str = "name"
    arguments_key: str = "arguments"
    before_name: str = '{"name": "'


@dataclass(frozen=True)
class JsonArguments:
    """The arguments are a JSON object."""


@dataclass(frozen=True)
class XmlArguments:
    """Each argument stands between markers, and a string is written as it is."""

    before_key: str
    before_string: str
    before_other: str  # differs only in a style that says which values are strings
    after_value: str


@dataclass(frozen=True)
class LiteralArguments:
    """The arguments are as in Python, `(a='x', b=[1])`, or as in Gemma, `{a:<q>x<q>,b:[1]}`."""

    opener: str = "("
    assignment: str = "="
    separator: str = ", "
    closer: str = ")"
    quote: str = ""  # a marker on both sides of a string, which then has no escapes


Syntax = JsonCall | JsonArguments | XmlArguments | LiteralArguments


@dataclass(frozen=True)
class CallStyle:
    name: str  # receipts store it
    syntax: Syntax
    head: str = ""
    neck: str = ""
    between: str | None = None  # None where a turn has one call
    tail: str = ""
    opener: str = ""  # the marker that `head` starts with. With none, calls can only start a reply.
    special_token_ids: frozenset[int] = frozenset()  # in its markers: the parser gets their names
    also: "CallStyle | None" = None  # another that the template names, and that is read as well


TAGGED = CallStyle(  # Hermes, Qwen and others
    "tagged",
    JsonCall(),
    head="<tool_call>\n",
    between="\n</tool_call>\n<tool_call>\n",
    tail="\n</tool_call>",
    opener="<tool_call>",
)
LLAMA_3 = CallStyle("llama3", JsonCall(arguments_key="parameters"))
BARE = CallStyle("bare", JsonCall())  # what a grammar can make a model of any style write
FIXED_STYLES = (TAGGED, LLAMA_3, BARE)  # their grammars never change, so that replies don't
# gpt-oss's, which `gateway.thinking` reads and writes.
CHANNEL_CALLS = CallStyle("channels", JsonArguments())
STYLES = {style.name: style for style in (*FIXED_STYLES, CHANNEL_CALLS)}


def atoms(text: str) -> list[str]:
    """Returns a style's text as tags, words and signs. A reply may have any space between them."""
    return _ATOM.findall(text)


def style_of(template_source: str) -> CallStyle | None:
    """Returns the fixed style that a template's source mentions, if any."""
    if TAGGED.opener in template_source:
        return TAGGED
    if '"parameters": ' in template_source and "ipython" in template_source:
        return LLAMA_3
    return None
