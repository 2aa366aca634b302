"""Reads one value as it arrives, and writes it to a sink as JSON.

Each reader returns whether the value was whole. Nothing is decoded, so numbers keep their digits.
"""

import json
import math
import re
from json.encoder import encode_basestring

from gateway.tools.cursor import SPACE, Cursor, Reading, Sink

WORD = re.compile(r"[\w+\-.$]*")
SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_BRACKETS = {"{": ("{", "}"), "[": ("[", "]"), "(": ("[", "]")}
_ESCAPES = dict(zip("\"'\\/abfnrtv0", "\"'\\/\a\b\f\n\r\t\v\0", strict=True)) | {"\n": ""}
_NUM_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_HEX = re.compile("[0-9a-fA-F]+")


def copy_json(cursor: Cursor, sink: Sink, stops: tuple[str, ...]) -> Reading[bool]:
    """Copies an object, an array or a string as it is written, valid or not, until its brackets
    close. Outside its strings, it gives up at any of `stops`.
    """
    signs, depth = (*'"{}[]', *(stop[0] for stop in stops)), 0
    while sign := (yield from cursor.until(signs, sink)):
        for stop in stops:
            if stop[0] == sign and (yield from cursor.sees(stop)):
                return False
        sink(cursor.skip(1))
        if sign == '"':
            while (end := (yield from cursor.until(('"', "\\"), sink))) == "\\":
                sink(cursor.skip(len((yield from cursor.peek(2)))))
            if not end:
                return False
            sink(cursor.skip(1))
        depth += (sign in "{[") - (sign in "}]")
        if not depth:
            return True
    return False


def read_literal(
    cursor: Cursor, sink: Sink, quote: str = "", *, is_call: bool = False
) -> Reading[bool]:
    """Translates a value in Python's or JSON's syntax. It gives up at what neither can hold.

    A bare word is a string, as is the text between two `quote`s. With `is_call`, the outermost
    brackets hold an object.
    """
    closers: list[str] = []
    comma = ""  # held, since Python allows one before a closing bracket
    while True:
        yield from cursor.span(SPACE)
        if not (sign := (yield from cursor.peek())):
            return False
        if closers and sign == ",":
            comma = cursor.skip(1) + " "
            continue
        if closers and sign in ")]}":
            cursor.skip(1)
            sink(closers.pop())
        elif closers and sign in ":=":
            cursor.skip(1)
            sink(": ")
        elif sign in _BRACKETS:
            opener, closer = _BRACKETS["{"] if is_call and not closers else _BRACKETS[sign]
            cursor.skip(1)
            sink(comma + opener)
            closers.append(closer)
        else:
            sink(comma)
            if not (yield from _read_scalar(cursor, sink, quote, in_object=closers[-1:] == ["}"])):
                return False
        comma = ""
        if not closers:
            return True


def read_raw_string(cursor: Cursor, sink: Sink, ends: tuple[str, ...]) -> Reading[bool]:
    """Writes the rest of a string that has no escapes, and passes the marker that ends it."""
    if end := (yield from cursor.until(ends, lambda text: sink(encode_basestring(text)[1:-1]))):
        cursor.skip(len(end))
        sink('"')
    return bool(end)


def scalar_of(word: str) -> str | None:
    """Returns the JSON of a number or a constant, or None if the word is neither."""
    if SCALAR.fullmatch(word := _CONSTANTS.get(word, word)):
        return word
    try:  # Python has more ways to write a float, such as .5
        return repr(float(word)) if "." in word and math.isfinite(float(word)) else None
    except ValueError:
        return None


def _read_scalar(cursor: Cursor, sink: Sink, quote: str, in_object: bool) -> Reading[bool]:
    if quote and (yield from cursor.take_atoms([quote])):
        sink('"')
        return (yield from read_raw_string(cursor, sink, (quote,)))
    if (sign := (yield from cursor.peek())) in ("'", '"'):
        is_triple = yield from cursor.sees(sign * 3)
        return (yield from _read_string(cursor, sink, cursor.skip(3 if is_triple else 1)))
    if not (word := (yield from cursor.span(WORD))):
        return False
    is_key = False
    if in_object:
        yield from cursor.span(SPACE)
        is_key = (yield from cursor.peek()) in (":", "=")
    sink((not is_key and scalar_of(word)) or json.dumps(word, ensure_ascii=False))
    return True


def _read_string(cursor: Cursor, sink: Sink, quote: str) -> Reading[bool]:
    def write(text: str) -> None:
        sink(encode_basestring(text)[1:-1])

    sink('"')
    while (end := (yield from cursor.until((quote, "\\"), write))) == "\\":
        cursor.skip(1)
        letter = yield from cursor.peek()
        count = _NUM_HEX_DIGITS.get(letter, 0)
        digits = (yield from cursor.peek(1 + count))[1:]
        if letter in _ESCAPES:
            write(_ESCAPES[cursor.skip(1)])
        elif len(digits) == count and _HEX.fullmatch(digits) and int(digits, 16) <= 0x10FFFF:
            cursor.skip(1 + count)
            sink(json.dumps(chr(int(digits, 16)))[1:-1])  # as an escape: it may be half of a pair
        else:
            write("\\")
    if end:
        cursor.skip(len(end))
        sink('"')
    return bool(end)
