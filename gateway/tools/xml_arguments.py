"""Reads arguments that stand between markers, and writes them as a JSON object."""

import json
import re
from collections.abc import Callable
from json.encoder import encode_basestring

from gateway.tools.cursor import SPACE, Cursor, Reading, Sink
from gateway.tools.schemas import Parameter
from gateway.tools.styles import XmlArguments, atoms
from gateway.tools.values import WORD, read_literal, read_raw_string, scalar_of
from seedspec.errors import InvalidRequestError
from seedspec.transport.strict_json import parse_object

KEY = re.compile(r'[^<>"\n]*')
_SCALAR_TYPES = {"true": "boolean", "false": "boolean", "null": "null"}
_CONTAINERS = {"[": "array", "{": "object"}


class XmlReader:
    """Reads one call's arguments. Their text does not show their types, so the schema gives them.

    A value that is of none of its schema's types is a string.
    """

    def __init__(
        self,
        cursor: Cursor,
        sink: Sink,
        syntax: XmlArguments,
        parameter_of: Callable[[str], Parameter],
        is_enforced: bool,
    ) -> None:
        """`is_enforced` says that a grammar holds the arguments to the schema."""
        self._cursor, self._sink, self._syntax = cursor, sink, syntax
        self._parameter_of, self._is_enforced = parameter_of, is_enforced
        self._closer = syntax.after_value.strip()
        self._ends = (syntax.after_value, self._closer)

    def read(self, followers: list[str]) -> Reading[None]:
        """Reads to the last argument's end. The object is closed if one of `followers` is next."""
        cursor, separator = self._cursor, ""
        self._sink("{")
        while found := (yield from self._read_key()):
            key, is_string = found
            self._sink(f"{separator}{encode_basestring(key)}: ")
            if not (yield from self._read_value(self._parameter_of(key), is_string)):
                return
            separator = ", "
        for follower in followers:
            cursor.mark()
            is_next = yield from cursor.take_atoms([follower])
            cursor.rewind()
            if is_next:
                self._sink("}")
                return

    def _read_key(self) -> Reading[tuple[str, bool | None] | None]:
        """Returns the next key, and whether its value is a string if the style says so."""
        cursor, syntax = self._cursor, self._syntax
        for before in dict.fromkeys([syntax.before_string, syntax.before_other]):
            cursor.mark()
            if (yield from cursor.take_atoms(atoms(syntax.before_key))):
                key = yield from cursor.span(KEY)
                if (yield from cursor.take_atoms(atoms(before))):
                    cursor.unmark()
                    yield from cursor.take(before[len(before.rstrip()) :])
                    says = syntax.before_string != syntax.before_other
                    return key.strip(), before == syntax.before_string if says else None
            if cursor.is_at_end:  # what was cut is a part of the call, and no text
                cursor.unmark()
                break
            cursor.rewind()
        return None

    def _read_value(self, parameter: Parameter, is_string: bool | None) -> Reading[bool]:
        cursor, types = self._cursor, parameter.types
        if is_string is None and self._is_enforced and not parameter.is_text:
            is_string = False  # the grammar has asked for JSON
        if is_string is False:
            return (yield from self._read_literal())
        if not is_string and types != {"string"}:
            cursor.mark()
            if scalar := (yield from self._read_scalar(types)):
                cursor.unmark()
                self._sink(scalar)
                return True
            cursor.rewind()
            cursor.mark()
            yield from cursor.span(SPACE)
            kind = _CONTAINERS.get((yield from cursor.peek()))
            cursor.rewind()
            if kind in types:
                read = self._read_either if "string" in types else self._read_literal
                return (yield from read())
        self._sink('"')
        return (yield from read_raw_string(cursor, self._sink, self._ends))

    def _read_scalar(self, types: frozenset[str]) -> Reading[str | None]:
        yield from self._cursor.span(SPACE)
        scalar = scalar_of((yield from self._cursor.span(WORD)))
        if not scalar or _SCALAR_TYPES.get(scalar, "number") not in {*types, "null"}:
            return None
        return scalar if (yield from self._cursor.take_atoms([self._closer])) else None

    def _read_literal(self) -> Reading[bool]:
        is_whole = yield from read_literal(self._cursor, self._sink)
        return is_whole and (yield from self._cursor.take_atoms([self._closer]))

    def _read_either(self) -> Reading[bool]:
        """Reads what is JSON if all of it parses, and otherwise a string. So it is held."""
        parts: list[str] = []
        end = yield from self._cursor.until(self._ends, parts.append)
        self._cursor.skip(len(end))
        text = "".join(parts)
        try:
            parse_object(f'{{"": {text}}}', "value")
            json.loads(text)  # it is one value, and did not add members to that object
            is_json = True
        except (InvalidRequestError, ValueError):
            is_json = False
        self._sink(text.strip() if is_json else encode_basestring(text)[: None if end else -1])
        return bool(end)
