"""Renders a chat in a form that its template takes, and sees that nothing is left out."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial

from gateway.text.chat_template import ChatTemplate
from gateway.text.codec import TextCodec
from gateway.tools.forms import Form
from seedspec.errors import InvalidRequestError, one_line
from seedspec.types import Chat, Message

_Render = Callable[[Chat], str]
_TURN_ROLES = ("user", "assistant", "tool")
_MARK = "seedspecmark{}x"
_MARKS = re.compile(_MARK.format("([0-9]+)"), re.IGNORECASE)
_OWN_TEMPLATE = "start the server with a --chat-template file that has"


def render_chat(chat: Chat, codec: TextCodec) -> str:
    """Returns the prompt's text, or raises the refusal of the last form that was tried."""
    template = codec.template_for(chat)
    template.check_variables(chat.chat_template_kwargs)
    refusal = None
    for form in _forms(chat, template, codec):
        render = partial(template.render, form=form)
        try:
            text = render(chat)
            _check_tools_are_shown(chat, render, text)
            _check_instructions_are_shown(chat, render, text)
        except InvalidRequestError as error:
            refusal = error
        else:
            return text
    assert refusal
    raise refusal


def _forms(chat: Chat, template: ChatTemplate, codec: TextCodec) -> Iterator[Form]:
    """Yields the forms to try. The plain one is first, so a chat is changed only if it must be."""
    has_reasoning = any(message.get("reasoning_content") for message in chat.messages)
    yield Form(codec.habits_of(template).form.reasoning_key) if has_reasoning else Form()
    learned = codec.habits_of(template).form
    yield learned
    if has_reasoning:  # gpt-oss's template refuses it beside both content and calls
        yield replace(learned, reasoning_key=None)


def _check_tools_are_shown(chat: Chat, render: _Render, text: str) -> None:
    """Refuses a chat with tools, calls or results that the template would leave out.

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
        if changed != chat and render(changed) == text:
            raise InvalidRequestError(
                field,
                f"the model's chat template has no place for {what}; {_OWN_TEMPLATE}, "
                "or for SmolLM2 with --chat-template smollm2-tools",
            )


def _check_instructions_are_shown(chat: Chat, render: _Render, text: str) -> None:
    """Refuses a chat with a message that the template would leave out, such as a second system
    message. It may do as it likes with the turns, from which it rightly drops earlier thinking.
    """
    doubtful = [
        index
        for index, message in enumerate(chat.messages)
        if message["role"] not in _TURN_ROLES
        and (content := message["content"].strip())
        and (index > 0 or content not in text)
    ]
    if not doubtful:
        return
    shown = set(_MARKS.findall(render(_marked(chat, set(doubtful)))))
    missing = [index for index in doubtful if str(index) not in shown]
    # A message that is not shown may still be heeded, as a switch.
    if missing and render(_marked(chat, set(missing))) == text:
        role = one_line(chat.messages[missing[0]]["role"], 40)
        raise InvalidRequestError(
            f"messages[{missing[0]}]",
            f"the model's chat template has no place for this {role} message, and would drop it; "
            f"join it to another, or {_OWN_TEMPLATE}",
        )


def _marked(chat: Chat, indices: Collection[int]) -> Chat:
    messages: list[Message] = [
        {**it, "content": it["content"] + _MARK.format(index)} if index in indices else it
        for index, it in enumerate(chat.messages)
    ]
    return replace(chat, messages=messages)
