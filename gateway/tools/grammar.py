"""Writes the grammar of a reply that may call tools."""

from collections.abc import Mapping
from typing import Any

from gateway.text.lark import literal
from gateway.text.markers import SpecialTokens
from gateway.tools.arguments_grammar import ArgumentRules
from gateway.tools.offer import ToolOffer
from gateway.tools.rules import Rules
from gateway.tools.styles import FIXED_STYLES, JsonCall, LiteralArguments, XmlArguments
from gateway.tools.writer import before_arguments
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
    style, rules = offer.style, Rules(special)
    is_fixed = style in FIXED_STYLES
    if offer.required:
        start = "calls"
    elif answer:
        field, source = answer
        if not style.opener:
            raise InvalidRequestError(
                field,
                "cannot be combined with tool_choice auto: in this model's style, "
                "a call could not be told from an answer",
            )
        start = f"calls | answer\nanswer: {source}"
    elif not offer.needs_grammar:
        return None
    elif not style.opener:
        sign = "\\[" if style.head.startswith("[") else "{"
        start = f"calls | TEXT\nTEXT: /\\s*([^{sign}\\s](?s:.*))?/"
    elif is_fixed:
        start = (
            f"TEXT | lead opened_calls\nlead[lazy]: TEXT {literal(style.opener)}\nTEXT: /(?s:.*)/"
        )
    else:
        start = f"{rules.text_without(style.opener)} | {rules.through(style.opener)} opened_calls"
    return f"{start}\n{_fixed_rules(offer) if is_fixed else _learned_rules(offer, rules)}"


def arguments_schema(tool: Tool, required: bool) -> Mapping[str, Any]:
    """Returns the schema that a grammar holds a call's arguments to."""
    if not (required or tool.strict):
        return ANY_OBJECT
    return _NO_ARGUMENTS if tool.parameters is None else {**tool.parameters, **ANY_OBJECT}


def _fixed_rules(offer: ToolOffer) -> str:
    """Returns the rules `calls`, and `opened_calls`, which is the same less its first opener."""
    style = offer.style
    opener, closer = literal(style.opener), literal(style.tail.strip())
    bodies = [
        literal(before_arguments(style, tool.name))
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


def _learned_rules(offer: ToolOffer, rules: Rules) -> str:
    """Returns the same two rules for a style that was learned, with the rest of `rules`."""
    style, syntax = offer.style, offer.style.syntax
    bodies = []
    for tool in offer.tools:
        schema = arguments_schema(tool, offer.required)
        if isinstance(syntax, XmlArguments | LiteralArguments):
            arguments = ArgumentRules(rules, syntax, tool.name, schema).sequence()
        else:
            arguments = json_rule(schema) + ' "}"' * isinstance(syntax, JsonCall)
        bodies.append(f"{rules.text(before_arguments(style, tool.name))} {arguments}")
    body = rules.add("\n | ".join(bodies))
    more = f"({rules.text(style.between)} {body})*" if style.between is not None else ""
    head, tail = rules.text(style.head.removeprefix(style.opener)), rules.text(style.tail)
    return "\n".join(
        [
            f"calls: {rules.text(style.opener)} opened_calls",
            f"opened_calls: {head} {body} {more * offer.several} {tail}",
            *rules.lines,
        ]
    )
