"""Gives a command a flag for each request parameter that has a help text in the table."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

from seedspec.parameters import PARAMETERS, Parameter
from seedspec_cli.options import flag

_FLAGGED = [parameter for parameter in PARAMETERS.values() if parameter.help]


def with_parameter_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces the command's argument `parameters` with the flags, whose values it then gets."""

    @wraps(command)
    def flagged(**arguments: Any) -> None:
        parameters = {it.name: arguments.pop(it.name) for it in _FLAGGED}
        command(**arguments, parameters=parameters)

    arguments = list[inspect.Parameter]()
    for argument in inspect.signature(command).parameters.values():
        arguments += map(_argument, _FLAGGED) if argument.name == "parameters" else [argument]
    flagged.__signature__ = inspect.Signature(arguments)  # type: ignore[attr-defined]
    return flagged


def _argument(parameter: Parameter) -> inspect.Parameter:
    shown = parameter.default is not None and f"{parameter.default:g}"
    option = flag(parameter.name.replace("_", "-"), parameter.help, show_default=shown)
    annotation = Annotated[parameter.type | None, option]  # type: ignore[name-defined]
    return inspect.Parameter(
        parameter.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
