"""Checks a request's thinking fields, and finds how each reply's thinking is treated."""

from collections.abc import Sequence
from dataclasses import replace

from gateway.text.codec import TextCodec
from gateway.thinking import channels
from gateway.thinking.styles import CHANNELS, Thinking, ThinkingStyle
from gateway.tools.offer import ToolOffer
from gateway.validation.parameters import checked, require
from seedspec.errors import InvalidRequestError
from seedspec.parameters import Parameters
from seedspec.types import Chat
from seedspec.workers.sampling import ThinkingBudget

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_NEEDS_PARSER = "needs a server that was started with --reasoning-parser auto"
_TAIL_TOKENS = 64  # of a prompt: enough for any marker, and the space after it
_TURN_START_CHARACTERS = 64  # what a template may write between an opener and a turn's content


def check_budget(parameters: Parameters, parses_reasoning: bool, has_text: bool) -> int | None:
    """Returns `thinking_token_budget`, or None for no limit."""
    if (budget := checked(parameters, "thinking_token_budget")) in (None, -1):
        return None
    if not parses_reasoning:
        raise InvalidRequestError("thinking_token_budget", _NEEDS_PARSER)
    if has_text:
        raise InvalidRequestError("thinking_token_budget", "applies only to a chat")
    return int(budget)


def with_effort(chat: Chat, parses_reasoning: bool, field: str) -> Chat:
    """Returns the chat with its `reasoning_effort` as variables for the template."""
    effort, field = chat.reasoning_effort, f"{field}.reasoning_effort"
    if effort is None or (effort == "none" and not parses_reasoning):
        return chat
    require(effort in EFFORTS, field, f"one of {', '.join(EFFORTS)}", repr(effort))
    if not parses_reasoning:
        raise InvalidRequestError(field, _NEEDS_PARSER)
    # Templates have two names for the switch, and gpt-oss's knows three levels.
    level = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}.get(effort, effort)
    variables = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
    asked = {**variables, "reasoning_effort": level, **chat.chat_template_kwargs}
    return replace(chat, chat_template_kwargs=asked)


def parsed_thinking(style: ThinkingStyle, chat: Chat, text: str, budget: int | None) -> Thinking:
    """Returns how the parser treats the reply to a chat, whose prompt is the text."""
    phase = style.phase_after(text)
    if chat.continue_final_message and phase == "before":
        last = chat.messages[-1]
        length = len(last["content"]) + len(last.get("reasoning_content", ""))
        phase = style.phase_in(text[-length - _TURN_START_CHARACTERS :])
    return Thinking(style, phase, is_parsed=True, budget=None if phase == "after" else budget)


def unparsed_thinking(
    prompt_ids: Sequence[int], offer: ToolOffer, has_format: bool, codec: TextCodec
) -> Thinking | None:
    """Returns the thinking in which no tool call counts, for a reply that the parser leaves alone.

    It follows from the prompt's ids, so that a receipt need not record it.
    """
    style = codec.thinking_style(is_parsed=False)
    if style is None or style == CHANNELS:
        return None
    if offer.required or has_format:  # that is the whole reply, whatever the prompt has opened
        return None
    markers = style.opener + style.closer
    if offer.needs_grammar and codec.special.split(markers) != [markers]:  # it masks special tokens
        return None
    tail = b"".join(codec.token_bytes[token] for token in prompt_ids[-_TAIL_TOKENS:])
    phase = style.phase_after(tail.decode(errors="replace"))
    return None if phase == "after" else Thinking(style, phase, is_parsed=False)


def budget_of(
    thinking: Thinking | None, has_tools: bool, codec: TextCodec
) -> ThinkingBudget | None:
    """Returns what a worker needs to end the thinking in time."""
    if thinking is None or thinking.budget is None:
        return None

    def as_bytes(marker: str) -> bytes:
        parts = codec.special.split(marker)
        return b"".join(
            it.encode() if isinstance(it, str) else b"\xff" + codec.token_bytes[it] for it in parts
        )

    style = thinking.style
    forced = style.closer
    if style == CHANNELS and not has_tools:  # with tools, a grammar rules out more thinking
        forced += channels.NEXT_MESSAGE + channels.ANSWER_HEADER
    return ThinkingBudget(
        thinking.budget,
        as_bytes(style.opener) if thinking.phase == "before" else b"",
        as_bytes(style.closer),
        tuple(codec.encode(forced, add_special_tokens=False)),
    )
