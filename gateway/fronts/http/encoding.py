"""Writes JSON, at once or in parts. A long array may be given as an iterator.

It is ASCII: some clients split events at Unicode's other line breaks too.
"""

import json
from collections.abc import Iterable, Iterator
from itertools import islice

_ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"), default=list)
_PART_BYTES = 16 << 10  # aimed at: an item may be one id, or a token with 128 logprobs
_FIRST_ITEMS = 4


def encode(value: object) -> bytes:
    return _ENCODER.encode(value).encode()


def encode_in_parts(value: object) -> Iterator[bytes]:
    """Yields what `encode` returns, in parts that each take little time.

    A function stands for its result, and is called once all before it has been written.
    """
    if isinstance(value, dict):
        yield b"{"
        for index, (name, member) in enumerate(value.items()):
            yield b"%b%b:" % (b"," * bool(index), encode(name))
            yield from encode_in_parts(member)
        yield b"}"
    elif isinstance(value, Nested):
        yield b"["
        for index, item in enumerate(value):
            yield b"," * bool(index)
            yield from encode_in_parts(item)
        yield b"]"
    elif isinstance(value, Iterable) and not isinstance(value, str):
        yield b"["
        items, comma, count = iter(value), b"", _FIRST_ITEMS
        while some := list(islice(items, count)):
            yield (part := comma + encode(some)[1:-1])
            comma, count = b",", min(2 * count, count * _PART_BYTES // len(part) + 1)
        yield b"]"
    elif callable(value):
        yield from encode_in_parts(value())
    else:
        yield encode(value)


class Nested:
    """An array whose items may be long themselves."""

    def __init__(self, items: Iterable[object]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[object]:
        return iter(self._items)
