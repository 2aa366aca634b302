"""Limits on what a request parses to, checked before it is parsed.

A few megabytes of `[],` would parse to hundreds, and the parser holds the GIL throughout.
"""

import json
from collections.abc import Iterable

from google.protobuf.message import Message

from gateway.text.codec import TextCodec
from seedspec.errors import ContextLengthError, InvalidRequestError

MAX_VALUES = (1 << 21) + (1 << 18)  # room for the most prompt tokens, as ids, and the rest
MAX_OBJECTS = 1 << 18  # objects, arrays and strings, which cost many times what a number does
MAX_TOKENISED = 1 << 18  # tokens of one text, if the context is shorter
_SLICE_CHARACTERS = 1 << 16
_TOKENS_A_CUT = 64  # far more than cutting a text in two adds to its tokens


def check_json_size(texts: Iterable[str | bytes], field: str) -> None:
    """Refuses JSON texts that hold too many values between them. They need not be valid."""
    values = objects = 0
    for text in texts:
        unescaped = _as_utf8(text).replace(b"\\\\", b"").replace(b'\\"', b"")
        objects += unescaped.count(b'"') // 2
        _check(values, objects, field)
        outside = b"".join(unescaped.split(b'"')[::2])  # of the strings
        objects += outside.count(b"[") + outside.count(b"{")
        values += outside.count(b",") + 1
        _check(values, objects, field)


def check_message_size(message: Message, field: str) -> None:
    """Refuses a protobuf message that would make too many Python values."""
    values, objects, messages = 0, 0, [message]
    while messages:
        for kind, value in messages.pop().ListFields():
            count = len(value) if kind.is_repeated else 1
            values += count
            objects += count * (kind.type in (kind.TYPE_MESSAGE, kind.TYPE_STRING))
            _check(values, objects, field)
            if kind.message_type and not kind.message_type.GetOptions().map_entry:
                messages += value if kind.is_repeated else [value]


def check_text_size(
    text: str, codec: TextCodec, context: int, field: str, may_be_longer: bool = False
) -> None:
    """Refuses a text that is far too long for the context, without tokenising all of it. One that
    `may_be_longer` is only to be counted or truncated.

    A tokenizer takes over a hundred times a text's bytes in memory.
    """
    most = max(context, MAX_TOKENISED * may_be_longer)
    if len(text) > most * codec.longest_token or _exceeds(text, codec, most):
        problem = f"{len(text)} characters cannot fit the context of {context} tokens"
        if most > context:
            problem += f", and have more than the {most} tokens that are ever read"
        raise ContextLengthError(field, problem, context)


def _exceeds(text: str, codec: TextCodec, most_tokens: int) -> bool:
    if len(text) <= 2 * _SLICE_CHARACTERS or len(text.encode()) <= most_tokens:
        return False
    at_least = 0
    for start in range(0, len(text), _SLICE_CHARACTERS):
        ids = codec.encode(text[start : start + _SLICE_CHARACTERS], add_special_tokens=False)
        at_least += len(ids) - _TOKENS_A_CUT
        if at_least > most_tokens:
            return True
    return False


def _as_utf8(text: str | bytes) -> bytes:
    if isinstance(text, bytes):
        if (encoding := json.detect_encoding(text)).startswith("utf-8"):
            return text
        text = text.decode(encoding, errors="replace")  # Python's parser reads UTF-16 and 32 too
    return text.encode(errors="replace")


def _check(values: int, objects: int, field: str) -> None:
    if objects > MAX_OBJECTS:
        problem = f"holds more than {MAX_OBJECTS} objects, arrays and strings"
        raise InvalidRequestError(field, problem)
    if values > MAX_VALUES:
        raise InvalidRequestError(field, f"holds more than {MAX_VALUES} values")
