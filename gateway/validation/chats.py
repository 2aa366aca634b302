"""Checks a conversation and its tools, and renders it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from gateway.text.codec import TextCodec
from gateway.tools.choosing import offer_for
from gateway.tools.offer import ToolOffer
from gateway.validation.parameters import require
from gateway.validation.rendering import render_chat
from seedspec.errors import InvalidRequestError
from seedspec.types import Chat, Tool

MAX_TOOLS = 128
_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


def check_chat(
    chat: Chat, codec: TextCodec, parses_reasoning: bool, field: str, has_format: bool = False
) -> tuple[str, ToolOffer | None]:
    """Returns the prompt's text, and the tools that its reply may call.

    `has_format` says that the request has an output format.
    """
    with _within(field):
        _check_messages(chat)
        check_tools(chat.tools)
        _check_tool_choice(chat)
        if chat.tool_choice == "none":
            chat = replace(chat, tools=())
        text = render_chat(chat, codec)
        return text, offer_for(chat, codec, parses_reasoning, has_format) if chat.tools else None


@contextmanager
def _within(field: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{field}.{error.field}", error.problem) from error


def _check_messages(chat: Chat) -> None:
    if not chat.messages:
        raise InvalidRequestError("messages", "there must be at least one")
    for index, message in enumerate(chat.messages):
        if not message["role"]:
            raise InvalidRequestError(f"messages[{index}].role", "is required")
    if chat.continue_final_message and chat.add_generation_prompt:
        raise InvalidRequestError(
            "continue_final_message", "cannot be combined with add_generation_prompt"
        )
    if chat.continue_final_message and chat.messages[-1].get("tool_calls"):
        raise InvalidRequestError("continue_final_message", "cannot continue a message with calls")


def check_tools(tools: Sequence[Tool]) -> None:
    require(len(tools) <= MAX_TOOLS, "tools", f"at most {MAX_TOOLS}", len(tools))
    names = [tool.name for tool in tools]
    for index, tool in enumerate(tools):
        field, rule = f"tools[{index}]", "1 to 64 letters, digits, underscores and dashes"
        require(bool(_TOOL_NAME.fullmatch(tool.name)), f"{field}.name", rule, repr(tool.name))
        require(names.index(tool.name) == index, f"{field}.name", "unique", repr(tool.name))
        kind = (tool.parameters or {}).get("type", "object")
        require(kind == "object", f"{field}.parameters", "of the type 'object'", repr(kind))


def _check_tool_choice(chat: Chat) -> None:
    names = [tool.name for tool in chat.tools]
    if isinstance(choice := chat.tool_choice, Tool):
        require(choice.name in names, "tool_choice", "one of the tools", repr(choice.name))
    elif choice == "required" and not names:
        raise InvalidRequestError("tool_choice", "a call is required, but there are no tools")
