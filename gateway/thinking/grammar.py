"""Writes a grammar that lets a reply think first.

Each function takes and returns the right-hand side of a rule, and after it the rules that it needs.
"""

from gateway.text.lark import literal, marker
from gateway.text.markers import SpecialTokens
from gateway.thinking import channels
from gateway.thinking.styles import CHANNELS, Thinking
from gateway.tools.grammar import arguments_schema
from gateway.tools.offer import ToolOffer
from gateway.validation.json_schemas import json_rule

_THOUGHT = "THOUGHT: /(?s:.*)/"


def after_thinking(
    reply: str, is_terminal: bool, thinking: Thinking, special: SpecialTokens
) -> str:
    """Returns `reply` with thinking before it. `is_terminal` says that `reply` is a terminal.

    A lazy rule ends at its first match, and outranks any other reading of the same text. So this
    splits the reply just where `Splitter` does.
    """
    if thinking.phase == "after":
        return reply
    opener, closer = (marker(it, special) for it in (thinking.style.opener, thinking.style.closer))
    if not thinking.is_parsed:  # as without these rules, the reply may end anywhere in its text
        rest, rules = "(thought reply | THOUGHT)", f"reply: {reply}"
    elif is_terminal:  # its own first newline must not be taken for one of those after the closer
        padded = 'PADDED: "\\n\\n" REPLY | "\\n"? (REPLY & ~/\\n(?s:.*)/)'
        rest, rules = "thought PADDED", f"{padded}\nreply: REPLY\nREPLY: {reply}"
    else:
        rest, rules = "thought /\\n{1,2}/? reply", f"reply: {reply}"
    lines = [rest, f"thought{_laziness(closer)}: THOUGHT {closer}", _THOUGHT, rules]
    if thinking.phase == "before":
        lines[0] = f"opened {rest} | reply\nopened{_laziness(opener)}: /[ \\n]{{0,2}}/ {opener}"
    return "\n".join(lines)


def in_channels(
    answer: str | None, offer: ToolOffer | None, thinking: Thinking, special: SpecialTokens
) -> str | None:
    """Returns a reply of gpt-oss's: thinking, and then an answer or one call. It is None if the
    model is free to write anything.
    """
    holds_calls = offer is not None and (
        offer.required or thinking.budget is not None or any(tool.strict for tool in offer.tools)
    )
    if thinking.phase == "after" or not (answer or holds_calls):
        return answer
    messages = [_call(offer, index, special) for index in range(len(offer.tools))] if offer else []
    if not (offer and offer.required):
        messages.append(f"{marker(channels.ANSWER_HEADER, special)} answer")
    closer = marker(CHANNELS.closer, special)
    start = f"thought {marker(channels.NEXT_MESSAGE, special)}"
    if thinking.phase == "before":
        start = f"({marker(CHANNELS.opener, special)} {start})?"
    return "\n".join(
        [
            f"{start} message",
            f"thought{_laziness(closer)}: THOUGHT {closer}",
            _THOUGHT,
            "message: " + "\n | ".join(messages),
            f"answer: {answer or 'THOUGHT'}",
        ]
    )


def _call(offer: ToolOffer, index: int, special: SpecialTokens) -> str:
    """Returns a call's message. The model names the tool after the channel, and its template
    before.
    """
    tool = offer.tools[index]
    channel = marker(f"{channels.CHANNEL}commentary", special)
    recipient = literal(f" to=functions.{tool.name}")
    kind = f'(" "? {marker(f"{channels.CONSTRAIN}json", special)} | " json")?'
    header = f"({channel} {recipient} | {recipient} {channel}) {kind}"
    arguments = json_rule(arguments_schema(tool, offer.required))
    return f"{header} {marker(channels.MESSAGE, special)} {arguments}"


def _laziness(sequence: str) -> str:
    """Returns a rule's attribute. One with a special token needs none, and may have none."""
    return "" if "<[" in sequence else "[lazy]"
