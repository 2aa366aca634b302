"""Chooses the style in which a reply's calls are written and read."""

from dataclasses import replace

from gateway.text.codec import TextCodec
from gateway.thinking.styles import CHANNELS
from gateway.tools.learning import reads_as
from gateway.tools.offer import ToolOffer
from gateway.tools.styles import BARE, CHANNEL_CALLS, STYLES, CallStyle, style_of
from seedspec.errors import InvalidRequestError, one_line
from seedspec.types import Chat, Tool


def offer_for(chat: Chat, codec: TextCodec, parses_reasoning: bool, has_format: bool) -> ToolOffer:
    """Returns what the reply to a chat with tools may call, and how.

    A grammar decides tokens. So under one, a template that had a fixed style before styles were
    learned keeps it, unless the reasoning parser is on, which is a part of the fingerprint.
    """
    choice = chat.tool_choice
    name = choice.name if isinstance(choice, Tool) else None
    offer = ToolOffer(
        tools=[tool for tool in chat.tools if name in (None, tool.name)],
        style=BARE,
        required=choice != "auto",
        several=chat.parallel_tool_calls and name is None,
    )
    has_channels = codec.thinking_style(is_parsed=parses_reasoning) == CHANNELS
    if has_channels and parses_reasoning:
        return replace(offer, style=CHANNEL_CALLS)
    learned = codec.learned_style()
    fixed = style_of(codec.template_for(chat).source) or (BARE if offer.required else None)
    if fixed and learned and not parses_reasoning:
        keeps_fixed = offer.needs_grammar or has_format or reads_as(learned, fixed)
        return replace(offer, style=fixed if keeps_fixed else learned)
    if style := learned or fixed:
        return replace(offer, style=style)
    remedy = (
        "a server that was started with --reasoning-parser auto, for this model"
        if has_channels
        else "a template that shows how a call is written, and the model's does not"
    )
    raise InvalidRequestError("tool_choice", f"auto needs {remedy}; name a tool, or require one")


def style_named(name: str, codec: TextCodec) -> CallStyle:
    """Returns the style that a receipt names: a fixed one, or that of the model's template."""
    learned = codec.learned_style()
    styles = {**STYLES, learned.name: learned} if learned else STYLES
    if name not in styles:
        problem = f"must be one of {', '.join(styles)}, not {one_line(name, 40)}"
        raise InvalidRequestError("tools.style", problem)
    return styles[name]
