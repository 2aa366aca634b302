"""Writes the grammar of a reply that may call tools."""

from collections.abc import Mapping
from typing import Any

from gateway.text.lark import literal
from gateway.text.markers import SpecialTokens
from gateway.tools.offer import ToolOffer
from gateway.validation.json_schemas import ANY_OBJECT, json_rule
from seedspec.errors import InvalidRequestError
from seedspec.types import Tool

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def calls_grammar(
    offer: ToolOffer, answer: tuple[str, str] | None, special: SpecialTokens
) -> str | None:
    """Returns the right-hand side of the reply's rule, and then the rules that it needs, or None if
    the model is free to write anything.

    `answer` is an output format's field, and its right-hand side.
    """
    if offer.required:
        start = "calls"
    elif answer:
        field, source = answer
        if not offer.style.opener:
            raise InvalidRequestError(
                field,
                "cannot be combined with tool_choice auto: in this model's style, "
                "a call could not be told from an answer",
            )
        start = f"calls | answer\nanswer: {source}"
    elif offer.several and not any(tool.strict for tool in offer.tools):
        return None
    elif offer.style.opener:
        start = (
            "TEXT | lead opened_calls\n"
            f"lead[lazy]: TEXT {literal(offer.style.opener)}\n"
            "TEXT: /(?s:.*)/"
        )
    else:
        start = "calls | TEXT\nTEXT: /\\s*([^{\\s](?s:.*))?/"
    return f"{start}\n{_call_rules(offer)}"


def arguments_schema(tool: Tool, required: bool) -> Mapping[str, Any]:
    """Returns the schema that a grammar holds a call's arguments to."""
    if not (required or tool.strict):
        return ANY_OBJECT
    return _NO_ARGUMENTS if tool.parameters is None else {**tool.parameters, **ANY_OBJECT}


def _call_rules(offer: ToolOffer) -> str:
    """Returns the rules `calls`, and `opened_calls`, which is the same less its first opener."""
    style = offer.style
    opener, closer = literal(style.opener), literal(style.closer)
    bodies = [
        literal(f'{{"name": "{tool.name}", "{style.arguments_key}": ')
        + f' {json_rule(arguments_schema(tool, offer.required))} "}}"'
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
