"""JSON from outside, read strictly enough that it can be written out again as UTF-8 JSON."""

import json
import math
from collections.abc import Iterable
from typing import Any

from seedspec.errors import InvalidRequestError, one_line

MAX_DEPTH = 100  # so that nothing downstream runs out of stack
_TOO_DEEP = f"is nested more than {MAX_DEPTH} deep"


def parse_object(text: str | bytes, field: str) -> dict[str, Any]:
    """Parses a JSON object, or raises InvalidRequestError.

    Python's parser alone lets NaN and lone surrogates through.
    """
    try:
        value = json.loads(text)
        if not isinstance(value, dict):
            raise InvalidRequestError(field, "must be a JSON object")
        _check_members(value, [])
    except UnicodeEncodeError:
        problem = "holds a lone surrogate, or bytes that are not UTF-8"
        raise InvalidRequestError(field, problem) from None
    except RecursionError:
        raise InvalidRequestError(field, _TOO_DEEP) from None
    except json.JSONDecodeError as error:  # its "line 1" would mislead about a line of a file
        place = f"line {error.lineno}, " * (error.lineno > 1) + f"column {error.colno}"
        raise InvalidRequestError(field, f"is not valid JSON at {place}: {error.msg}") from None
    except ValueError as error:
        raise InvalidRequestError(field, f"is not valid JSON: {one_line(error)}") from None
    return value


def _check_members(holder: dict[str, Any] | list[Any], path: list[str | int]) -> None:
    """Raises what writing the object or array out would. Unlike that, it lets other threads run."""
    if len(path) >= MAX_DEPTH:
        raise RecursionError
    members: Iterable[tuple[str | int, Any]] = enumerate(holder)
    if isinstance(holder, dict):
        "".join(holder).encode()
        members = holder.items()
    for step, value in members:
        kind = type(value)
        if kind is int:
            continue
        if kind is str:
            value.encode()
        elif kind is dict or kind is list:
            _check_members(value, [*path, step])
        elif kind is float and not math.isfinite(value):
            place = "".join(f"[{it}]" if isinstance(it, int) else f".{it}" for it in [*path, step])
            what = "NaN" if math.isnan(value) else "Infinity, or too large for a float"
            raise ValueError(f"{one_line(place[1:], 200)} is {what}")
