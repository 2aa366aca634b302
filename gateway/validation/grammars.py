"""Writes a request's format, tools and thinking as one grammar in llguidance's Lark syntax."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from gateway.text.lark import literal
from gateway.text.markers import SpecialTokens
from gateway.thinking.grammar import after_thinking, in_channels
from gateway.thinking.styles import CHANNELS, Thinking
from gateway.tools.grammar import calls_grammar
from gateway.tools.offer import ToolOffer
from gateway.validation.json_schemas import ANY_OBJECT, json_rule
from seedspec.errors import InvalidRequestError, one_line
from seedspec.model.grammar import MAX_GRAMMAR_BYTES
from seedspec.parameters import Parameters


@dataclass(frozen=True)
class Grammar:
    field: str  # whose fault it is if it doesn't compile
    source: str
    reply_bytes: int = 0  # about what a reply's matchers take in a worker, once it is checked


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
    return "CHOICE\nCHOICE: " + " | ".join(map(literal, choice))


def _grammar(text: str) -> str:
    check_grammar_size(Grammar("grammar", text))
    try:
        return f"%lark {{\n{any_to_lark(text)}\n}}"
    except Exception as error:  # the converter raises plain ones, and recurses
        problem = f"is neither Lark with a rule `start` nor valid GBNF: {one_line(error)}"
        raise InvalidRequestError("grammar", problem) from None


FORMATS: dict[str, Callable[[Any], str]] = {
    "json_object": lambda _: json_rule(ANY_OBJECT),
    "json_schema": json_rule,
    "regex": _regex,
    "choice": _choice,
    "grammar": _grammar,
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
    answer: Grammar | None,
    offer: ToolOffer | None,
    thinking: Thinking | None,
    special: SpecialTokens,
    tools_field: str,
) -> Grammar | None:
    """Returns the grammar of a whole reply, or None if the model is free to write anything."""
    source = answer.source if answer else None
    if thinking and thinking.style == CHANNELS:
        source = in_channels(source, offer, thinking, special)
    else:
        if offer:
            beside = (answer.field, answer.source) if answer else None
            source = calls_grammar(offer, beside, special)
        # A grammar that knew nothing of unparsed thinking would take an opener in it for a call.
        if source and thinking and (thinking.is_parsed or (offer and offer.style.opener)):
            is_terminal = answer is not None and answer.field in ("regex", "choice") and not offer
            source = after_thinking(source, is_terminal, thinking, special)
    if source is None:
        return None
    return Grammar(answer.field if answer and not offer else tools_field, f"start: {source}")
