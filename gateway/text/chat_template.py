"""Renders chat templates as transformers does, but with no clock, and without importing torch."""

import datetime
import json
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.parser import Parser

from gateway.text.sandbox import DeterministicEnvironment, deterministic
from gateway.tools.forms import Form
from seedspec.errors import InvalidRequestError, one_line
from seedspec.types import Chat

# Today's date would change replies overnight. This is the one in Llama 3.1's template.
DEFAULT_DATE = datetime.date(2024, 7, 26)

_FIELDS = ("messages", "tools", "add_generation_prompt", "continue_final_message")
_OWN_VARIABLES = (*_FIELDS, "chat_template", "strftime_now")
_CONTINUATION = "CONTINUE_FINAL_MESSAGE_TAG "
_PLAIN = Form()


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

        self._reserved = {*_OWN_VARIABLES, *self._template.globals}

    def check_variables(self, names: Iterable[str]) -> None:
        """Refuses a user's variable that would replace one of the server's."""
        if name := next((it for it in names if it in self._reserved), None):
            hint = "; use the request's field of that name" * (name in _FIELDS)
            raise InvalidRequestError("chat_template_kwargs", f"cannot set {name!r}{hint}")

    def render(self, chat: Chat, form: Form = _PLAIN) -> str:
        date, messages = chat.date or DEFAULT_DATE, form.messages(chat.messages)
        if chat.continue_final_message:
            messages[-1]["content"] = (messages[-1]["content"] or "") + _CONTINUATION
        opens_turn = chat.add_generation_prompt is not False and not chat.continue_final_message
        try:
            text = self._template.render(
                {
                    "documents": None,
                    "date_string": date.strftime("%d %b %Y"),
                    **chat.chat_template_kwargs,
                    "messages": messages,
                    "add_generation_prompt": opens_turn,
                    "tools": form.tools(chat.tools) or None,
                    "strftime_now": deterministic(date.strftime),
                }
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequestError(
                "messages", f"the model's chat template refused them: {one_line(error)}"
            ) from error
        return _to_be_continued(text) if chat.continue_final_message else text


def _to_be_continued(text: str) -> str:
    """Returns the text up to the end of the final message's content."""
    if (end := text.rfind(_CONTINUATION.strip())) < 0:
        problem = "the model's chat template does not show the final message's content"
        raise InvalidRequestError("continue_final_message", problem)
    # A template that has trimmed the space after the mark would trim the content's own.
    return text[:end] if text.startswith(_CONTINUATION, end) else text[:end].rstrip()
