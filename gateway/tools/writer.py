"""Writes calls as a model of some style would."""

import json
from collections.abc import Iterable, Mapping

from gateway.tools.styles import ID, CallStyle, JsonCall, LiteralArguments, XmlArguments


def write_calls(style: CallStyle, calls: Iterable[tuple[str, Mapping[str, object]]]) -> str:
    """Returns the text of calls, which are given as names and arguments."""
    head, between, tail = (it.replace(ID, "0") for it in (style.head, _between(style), style.tail))
    bodies = [_body(style, name, arguments) for name, arguments in calls]
    return head + between.join(bodies) + tail if bodies else ""


def before_arguments(style: CallStyle, name: str) -> str:
    """Returns a call's text from the end of the head to the start of the arguments."""
    if isinstance(syntax := style.syntax, JsonCall):
        return f'{syntax.before_name}{name}", "{syntax.arguments_key}": '
    return name + style.neck


def _between(style: CallStyle) -> str:
    return f"{style.tail}\n{style.head}" if style.between is None else style.between


def _body(style: CallStyle, name: str, arguments: Mapping[str, object]) -> str:
    syntax, start = style.syntax, before_arguments(style, name).replace(ID, "0")
    if isinstance(syntax, XmlArguments):
        return start + "".join(
            syntax.before_key
            + key
            + (
                syntax.before_string + it
                if isinstance(it, str)
                else syntax.before_other + _json(it)
            )
            + syntax.after_value
            for key, it in arguments.items()
        )
    if isinstance(syntax, LiteralArguments):
        pairs = (key + syntax.assignment + _literal(it, syntax) for key, it in arguments.items())
        return start + syntax.opener + syntax.separator.join(pairs) + syntax.closer
    return start + _json(arguments) + "}" * isinstance(syntax, JsonCall)


def _literal(value: object, syntax: LiteralArguments) -> str:
    if isinstance(value, str):
        return syntax.quote + value + syntax.quote if syntax.quote else _json(value)
    return _json(value) if syntax.quote else repr(value)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
