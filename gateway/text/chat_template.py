"""Renders chat templates as transformers does, but with no clock, and without importing torch."""

import datetime
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from seedspec.errors import InvalidRequestError, one_line
from seedspec.types import Chat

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
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[jinja2.ext.loopcontrols, _GenerationTag],
        )
        environment.filters["tojson"] = _to_json
        self._template = environment.from_string(
            source, globals={**special_tokens, "raise_exception": _raise_exception}
        )

    def render(self, chat: Chat) -> str:
        date = chat.date or DEFAULT_DATE
        try:
            return self._template.render(
                messages=chat.messages,
                add_generation_prompt=True,
                tools=None,
                documents=None,
                strftime_now=date.strftime,
                date_string=date.strftime("%d %b %Y"),
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequestError(
                "prompt.chat.messages", f"the model's chat template refused them: {one_line(error)}"
            ) from error
