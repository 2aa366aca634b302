"""Writes a request's output format, and its tools, as one grammar in llguidance's Lark syntax."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from gateway.tools.offer import ToolOffer
from seedspec.errors import InvalidRequestError
from seedspec.model.grammar import MAX_GRAMMAR_BYTES
from seedspec.parameters import Parameters
from seedspec.types import Tool

# At most one space after a comma or a colon, and none elsewhere, so that a model can't spend its
# reply on whitespace. These replace any options in the schema, which could loosen it.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True)
class Grammar:
    field: str  # whose fault it is if it doesn't compile
    source: str


def check_grammar_size(grammar: Grammar) -> None:
    """Refuses one that the compiler would, before it is copied for each prompt and sent there."""
    if (size := len(grammar.source.encode())) > MAX_GRAMMAR_BYTES:
        problem = f"its grammar has {size} bytes, and may have {MAX_GRAMMAR_BYTES}"
        raise InvalidRequestError(grammar.field, problem)


def _regex(regex: str) -> str:
    if "\n" in regex and re.search(r"\(\?[a-zA-Z]*x", regex):  # it would be taken literally
        raise InvalidRequestError("regex", "cannot span lines with the x flag")
    return f"/{regex_to_lark(regex, use_ascii='d')}/" if regex else '""'


def _choice(choice: Sequence[str]) -> str:
    if not choice:
        raise InvalidRequestError("choice", "must not be empty")
    # One terminal, because a rule can have only 2,000 alternatives.
    return "CHOICE\nCHOICE: " + " | ".join(map(_literal, choice))


def _json(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS}, ensure_ascii=False)


FORMATS: dict[str, Callable[[Any], str]] = {
    "json_object": lambda _: _json(_ANY_OBJECT),
    "json_schema": _json,
    "regex": _regex,
    "choice": _choice,
}


def answer_format(parameters: Parameters) -> Grammar | None:
    """Returns the right-hand side of the rule that the reply's text must follow, if there
    is one.
    """
    asked = [
        Grammar(name, write(value))
        for name, write in FORMATS.items()
        if (value := parameters.get(name)) is not None and value is not False
    ]
    if len(asked) > 1:
        raise InvalidRequestError(asked[1].field, f"cannot be combined with {asked[0].field}")
    return asked[0] if asked else None


def reply_grammar(
    answer: Grammar | None, offer: ToolOffer | None, tools_field: str
) -> Grammar | None:
    """Returns the grammar of a whole reply, or None if the model is free to write anything."""
    if offer is None:
        return answer and Grammar(answer.field, f"start: {answer.source}")
    if offer.required:
        start = "calls"
    elif answer:
        if not offer.style.opener:
            raise InvalidRequestError(
                answer.field,
                "cannot be combined with tool_choice auto: in this model's style, "
                "a call could not be told from an answer",
            )
        start = f"calls | answer\nanswer: {answer.source}"
    elif offer.several and not any(tool.strict for tool in offer.tools):
        return None
    elif offer.style.opener:
        start = (
            "TEXT | lead opened_calls\n"
            f"lead[lazy]: TEXT {_literal(offer.style.opener)}\n"
            "TEXT: /(?s:.*)/"
        )
    else:
        start = "calls | TEXT\nTEXT: /\\s*([^{\\s](?s:.*))?/"
    return Grammar(tools_field, f"start: {start}\n{_call_rules(offer)}")


def _call_rules(offer: ToolOffer) -> str:
    """Returns the rules `calls`, and `opened_calls`, which is the same less its first opener."""
    style = offer.style
    opener, closer = _literal(style.opener), _literal(style.closer)
    bodies = [
        _literal(f'{{"name": "{tool.name}", "{style.arguments_key}": ')
        + f' {_json(_arguments_schema(tool, offer.required))} "}}"'
        for tool in offer.tools
    ]
    rules = ["body: " + "\n | ".join(bodies)]
    if style.opener:
        more = f'("\\n" {opener} rest)*' if offer.several else ""
        rules += [f"calls: {opener} opened_calls", f"opened_calls: rest {more}"]
        rules += [f'rest: "\\n" body "\\n" {closer}']
    else:  # Llama 3's template takes one call in a turn
        rules += ["calls: body"]
    return "\n".join(rules)


def _arguments_schema(tool: Tool, required: bool) -> Mapping[str, Any]:
    if not (required or tool.strict):
        return _ANY_OBJECT
    return _NO_ARGUMENTS if tool.parameters is None else {**tool.parameters, **_ANY_OBJECT}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
