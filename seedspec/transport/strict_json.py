"""JSON from outside, read strictly enough that it can be written out again as UTF-8 JSON."""

import json
from itertools import chain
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
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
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
    if not isinstance(value, dict):
        raise InvalidRequestError(field, "must be a JSON object")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for each in chain.from_iterable(members) if isinstance(each, dict | list)]
    if level:
        raise InvalidRequestError(field, _TOO_DEEP)
    return value
