"""JSON from outside, read strictly enough that it can be written out again as UTF-8 JSON."""

import json
from typing import Any

from seedspec.errors import InvalidRequestError, one_line


def parse_object(text: str | bytes, field: str) -> dict[str, Any]:
    """Raises InvalidRequestError. Python's parser alone lets NaN and lone surrogates through."""
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(field, "holds a lone surrogate, which is not text") from None
    except RecursionError:
        raise InvalidRequestError(field, "is nested too deeply") from None
    except ValueError as error:
        raise InvalidRequestError(field, f"is not valid JSON: {one_line(error)}") from None
    if not isinstance(value, dict):
        raise InvalidRequestError(field, "must be a JSON object")
    return value
