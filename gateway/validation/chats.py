"""Checks a conversation and its tools, and renders it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from gateway.text.chat_template import ChatTemplate
from gateway.text.codec import TextCodec
from gateway.thinking.styles import CHANNELS
from gateway.tools.offer import ToolOffer
from gateway.tools.styles import BARE, CHANNEL_CALLS, style_of
from gateway.validation.parameters import require
from seedspec.errors import InvalidRequestError
from seedspec.transport.strict_json import parse_object
from seedspec.types import Chat, Message, Tool

MAX_TOOLS = 128
_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


def check_chat(
    chat: Chat, codec: TextCodec, parses_reasoning: bool, field: str
) -> tuple[str, ToolOffer | None]:
    """Returns the prompt's text, and the tools that its reply may call."""
    with _within(field):
        _check_messages(chat)
        check_tools(chat.tools)
        _check_tool_choice(chat)
        if chat.tool_choice == "none":
            chat = replace(chat, tools=())
        template = codec.template_for(chat)
        text = template.render(chat)
        _check_nothing_is_dropped(chat, template, text)
        has_channels = parses_reasoning and codec.thinking_style(is_parsed=True) == CHANNELS
        return text, _offer(chat, template, has_channels) if chat.tools else None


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
        for number, call in enumerate(message.get("tool_calls", ())):
            field = f"messages[{index}].tool_calls[{number}].arguments"
            parse_object(call.arguments or "{}", field)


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


def _check_nothing_is_dropped(chat: Chat, template: ChatTemplate, text: str) -> None:
    """Refuses a chat with a part that the template would leave out.

    A template has no place for a thing if changing the thing leaves its text the same.
    """

    def with_other_calls(message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        calls = [replace(call, name=call.name + "_") for call in message["tool_calls"]]
        return {**message, "tool_calls": calls}

    def with_other_result(message: Message) -> Message:
        is_result = message["role"] == "tool"
        return {**message, "content": message["content"] + "_"} if is_result else message

    tools = [replace(tool, name=tool.name + "_") for tool in chat.tools]
    chat = replace(chat, messages=list(chat.messages), tools=list(chat.tools))
    for field, what, changed in [
        ("tools", "tools", replace(chat, tools=tools)),
        ("messages", "tool calls", replace(chat, messages=[*map(with_other_calls, chat.messages)])),
        ("messages", "results", replace(chat, messages=[*map(with_other_result, chat.messages)])),
    ]:
        if changed != chat and template.render(changed) == text:
            raise InvalidRequestError(
                field,
                f"the model's chat template has no place for {what}; "
                "start the server with a --chat-template that has",
            )


def _offer(chat: Chat, template: ChatTemplate, has_channels: bool) -> ToolOffer:
    style, choice = CHANNEL_CALLS if has_channels else style_of(template.source), chat.tool_choice
    if style is None and choice == "auto":
        raise InvalidRequestError(
            "tool_choice",
            "auto needs a template whose calls are in the <tool_call> or the Llama 3 style; "
            "name a tool, or require one",
        )
    style = style or BARE
    named = choice.name if isinstance(choice, Tool) else None
    return ToolOffer(
        tools=[tool for tool in chat.tools if named in (None, tool.name)],
        style=style,
        required=choice != "auto",
        several=chat.parallel_tool_calls and named is None,
    )
