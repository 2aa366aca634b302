"""Renders chat templates as transformers does, but with no clock, and without importing torch."""

import datetime
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.parser import Parser

from gateway.text.sandbox import DeterministicEnvironment, deterministic
from seedspec.errors import InvalidRequestError, one_line
from seedspec.types import Chat, Message, Tool

# Today's date would change replies overnight. This is the one in Llama 3.1's template.
DEFAULT_DATE = datetime.date(2024, 7, 26)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 - the base class declares it

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """The `tojson` filter as transformers has it. Jinja's own escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _function(**fields: object) -> dict[str, object]:
    return {"type": "function", "function": {k: v for k, v in fields.items() if v is not None}}


def _tool(tool: Tool) -> dict[str, object]:
    return _function(name=tool.name, description=tool.description, parameters=tool.parameters)


def _message(message: Message) -> Mapping[str, object]:
    """Returns a message as templates take it: with a call's arguments as an object, not as text."""
    if "tool_calls" not in message:
        return message
    calls = [
        {"id": call.id, **_function(name=call.name, arguments=json.loads(call.arguments or "{}"))}
        for call in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        environment = DeterministicEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[jinja2.ext.loopcontrols, _GenerationTag],
        )
        environment.filters["tojson"] = _to_json
        self._template = environment.from_string(
            source, globals={**special_tokens, "raise_exception": deterministic(_raise_exception)}
        )

    def render(self, chat: Chat) -> str:
        date = chat.date or DEFAULT_DATE
        try:
            return self._template.render(
                messages=list(map(_message, chat.messages)),
                add_generation_prompt=True,
                tools=list(map(_tool, chat.tools)) or None,
                documents=None,
                strftime_now=deterministic(date.strftime),
                date_string=date.strftime("%d %b %Y"),
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequestError(
                "messages", f"the model's chat template refused them: {one_line(error)}"
            ) from error
