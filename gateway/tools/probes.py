"""Chats that are rendered only to see what a template makes of them."""

import json

from gateway.text.chat_template import ChatTemplate
from gateway.tools.forms import Form
from seedspec.errors import InvalidRequestError
from seedspec.types import Chat, Message, Tool, ToolCall

# Each word is one that no template holds, and no part of another.
FIRST, SECOND = "probe_first", "probe_second"
ARGUMENTS = {"key_a": "value_a", "key_b": "value_b", "key_c": 7531}
CONTENT, THOUGHT = "probe_content", "probe_thought"

_PROPERTIES = {
    key: {"type": "string" if isinstance(value, str) else "integer", "description": "A value"}
    for key, value in ARGUMENTS.items()
}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": [*ARGUMENTS]}
TOOLS = [Tool(name, "A function", _SCHEMA) for name in (FIRST, SECOND)]
# Their ids are as long as the server's own.
CALLS = [ToolCall(f"call_{it.name[-1] * 24}", it.name, json.dumps(ARGUMENTS)) for it in TOOLS]
QUESTION: Message = {"role": "user", "content": "A question"}


def turn(content: str = "", num_calls: int = 0, reasoning: str = "") -> Message:
    """Returns one of the assistant's messages."""
    message = Message(role="assistant", content=content, reasoning_content=reasoning)
    return {**message, "tool_calls": CALLS[:num_calls]} if num_calls else message


def results(count: int) -> list[Message]:
    return [{"role": "tool", "content": "A result", "tool_call_id": it.id} for it in CALLS[:count]]


def render(template: ChatTemplate, form: Form, *messages: Message) -> str:
    """Returns the text of a question and the messages, or "" if the template refuses them."""
    chat = Chat([QUESTION, *messages], tools=TOOLS, add_generation_prompt=not messages)
    try:
        return template.render(chat, form)
    except InvalidRequestError:
        return ""
