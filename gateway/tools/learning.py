"""Learns how a template takes a chat and how its model writes calls, by rendering probes."""

import itertools
import json
import re
from collections.abc import Collection
from dataclasses import astuple, dataclass, replace
from typing import get_args

from gateway.text.chat_template import ChatTemplate
from gateway.text.markers import SpecialTokens
from gateway.thinking import styles as thinking
from gateway.tools import probes
from gateway.tools.calls import Calls
from gateway.tools.forms import Form, Ids
from gateway.tools.instructions import read_instructions
from gateway.tools.layouts import read_layout
from gateway.tools.offer import ToolOffer
from gateway.tools.parser import CallParser
from gateway.tools.probes import CALLS, CONTENT, THOUGHT, render, results, turn
from gateway.tools.styles import FIXED_STYLES, ID, TAG, CallStyle, atoms, style_of

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_PIECE = re.compile(rf"\s*(?:{TAG.pattern}|\w+|\S)")


@dataclass(frozen=True)
class Habits:
    form: Form
    style: CallStyle | None


def learn(template: ChatTemplate, special: SpecialTokens, end_tokens: Collection[str]) -> Habits:
    """Returns a template's habits. `end_tokens` are the names of those that end a reply."""
    form, style = _form_with_calls(template), None
    if thinking.style_of_template(template.source) != thinking.CHANNELS:
        style = _style(template, form, end_tokens)
    style = style and _finished(style, special, style_of(template.source))
    form = form or Form(calls_in_content=style or style_of(template.source), fills_gaps=True)
    if not render(template, form, turn(), probes.QUESTION):
        form = replace(form, empty_reply=" ")
    return Habits(replace(form, reasoning_key=_reasoning_key(template, form)), style)


def _style(template: ChatTemplate, form: Form | None, ends: Collection[str]) -> CallStyle | None:
    """Returns the style in which the template renders calls, or else the one that it asks for."""
    # A template that prints an object as Python does shows its style only with text.
    for each in (form, replace(form, arguments_as_text=True)) if form else ():
        if style := _rendered_style(template, each, ends):
            return style
    style = read_instructions(render(template, Form()))
    return style and _without_ends(style, ends)


def _form_with_calls(template: ChatTemplate) -> Form | None:
    """Returns the plainest form in which the template shows earlier calls, if there is one."""
    num_mentions = [render(template, Form()).count(call.name) for call in CALLS]

    def shows(form: Form, count: int, content: str = "") -> bool:
        text = render(template, form, turn(content, count), *results(count))
        mentions = zip(CALLS[:count], num_mentions, strict=False)
        return "value_a" in text and all(text.count(call.name) > it for call, it in mentions)

    for ids, *flags in itertools.product(get_args(Ids), *[(False, True)] * 3):
        needs_reasoning, null_content, arguments_as_text = flags
        form = Form(
            ids=ids,
            needs_reasoning=needs_reasoning,
            null_content=null_content,
            arguments_as_text=arguments_as_text,
        )
        if shows(form, 1):
            return replace(
                form,
                one_call_a_turn=not shows(form, 2),
                omits_content=not shows(form, 1, CONTENT),
                fills_gaps=True,
            )
    return None


def _reasoning_key(template: ChatTemplate, form: Form) -> str | None:
    """Returns the key under which the template reads thinking, before calls or an answer."""
    turns = [turn("", 1, THOUGHT), *results(1)], [turn(CONTENT, 0, THOUGHT)]
    for key, messages in itertools.product(_REASONING_KEYS, turns):
        if THOUGHT in render(template, replace(form, reasoning_key=key), *messages):
            return key
    # It may still read one if a variable asks it to.
    return next((key for key in _REASONING_KEYS if key in template.source), None)


def _rendered_style(template: ChatTemplate, form: Form, ends: Collection[str]) -> CallStyle | None:
    """Returns the style of the probe's calls, if the parser reads them back in it."""
    count = 1 if form.one_call_a_turn else 2
    with_answer = render(template, form, turn(CONTENT))
    marked = text = _own_part(render(template, form, turn("", count)), with_answer)
    for call in form.messages([turn("", count)])[0]["tool_calls"]:
        marked = marked if form.ids == "named" else marked.replace(call["id"], ID)
    if not (whole := read_layout(marked)):
        return None
    if whole.opener and whole.opener in with_answer.partition(CONTENT)[2]:  # answers have it too
        return None
    calls = Calls(None)
    content = CallParser(ToolOffer(probes.TOOLS, whole, False, True), calls).feed(text, final=True)
    try:
        found = [(call.name, json.loads(call.arguments)) for call in calls.take()[1]]
    except ValueError:
        return None
    if content or found != [(call.name, probes.ARGUMENTS) for call in CALLS[:count]]:
        return None
    return _without_ends(whole, ends)


def _own_part(with_calls: str, with_answer: str) -> str:
    """Returns what a chat that ends in calls has, and one that ends in an answer has not."""
    before, _, after = (_PIECE.findall(it) for it in with_answer.partition(CONTENT))
    pieces = _PIECE.findall(with_calls)
    pieces = pieces[_num_shared(pieces, before) :]
    end = len(pieces) - _num_shared(pieces[::-1], after[::-1])
    text = "".join(pieces[:end])
    for style in thinking.STYLES.values():
        head, closer, rest = text.partition(style.closer)
        if closer and probes.FIRST not in head:
            text = rest
    return text


def _num_shared(one: list[str], other: list[str]) -> int:
    """Returns the length of two lists' common start, whatever their space."""
    matches = (a.strip() == b.strip() for a, b in zip(one, other, strict=False))
    return sum(itertools.takewhile(bool, matches))


def _without_ends(style: CallStyle, ends: Collection[str]) -> CallStyle | None:
    """Cuts a style short at a token that ends a reply, since nothing is written after one."""
    between, tail = style.between, style.tail
    for end in sorted(ends):
        if end in style.head or end in style.neck:
            return None
        between = None if between is None or end in between else between
        tail = tail.partition(end)[0].rstrip()
    return replace(style, between=between, tail=tail)


def _finished(style: CallStyle, special: SpecialTokens, named: CallStyle | None) -> CallStyle:
    """Returns the fixed style that a style amounts to, or else adds its special tokens."""
    texts = style.head, style.neck, style.between or "", style.tail, *astuple(style.syntax)
    ids = frozenset(it for text in texts for it in special.split(text) if isinstance(it, int))
    style = replace(style, special_token_ids=ids, also=named)
    for fixed in FIXED_STYLES:
        if (fixed.head, fixed.tail) == (style.head, style.tail) and reads_as(style, fixed):
            return fixed if named in (None, fixed) else style
    return style


def reads_as(style: CallStyle, other: CallStyle) -> bool:
    """Returns whether two styles differ only in their space, so that the parser sees none."""

    def outline(it: CallStyle) -> object:
        between = it.tail + it.head if it.between is None else it.between
        parts = it.head, it.neck, between.strip(";\n "), it.tail, *astuple(it.syntax)
        return [*map(atoms, parts)], it.special_token_ids

    return outline(style) == outline(other)
