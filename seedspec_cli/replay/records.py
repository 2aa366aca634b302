"""Cuts a file into its JSON objects, so that a damaged one costs no other.

The objects may be on a line each, indented, or the items of an array. One pass follows brackets and
strings, and holds one record at a time. A record is torn where a `{` can't be a part of it. After
any damage, what follows is taken for the rest of it, up to a line that starts anew, or a receipt.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from seedspec.transport.strict_json import MAX_DEPTH

MAX_RECORD_LENGTH = 256 << 20  # characters, less the indentation

_RECEIPT = '"receipt_version"'
_SPACE = re.compile(r"[\s\ufeff]*")  # each of joined files may have a BOM
# No JSON has `{` at the end of a line, or `{"` and a letter, within a string. That is where a
# string was torn and a record was appended.
_STRING_BODY = r'(?:[^"\\{\n]++|\\[^{\n]|\{(?=[^"\n]|"\W))*+'
_IN_STRING = re.compile(_STRING_BODY)
_UP_TO_BRACKET = re.compile(rf'(?:[^"{{}}\[\]]++|"{_STRING_BODY}")*+')
_LOOKAHEAD = 2  # characters after one that it takes to judge it


@dataclass(frozen=True)
class Record:
    place: str
    text: str = ""
    problem: str = ""  # in place of the text


class _Opening(NamedTuple):
    bracket: str
    line: int
    column: int
    indent: int  # of its line
    part: int  # where it is in the record's parts

    @property
    def place(self) -> str:
        return f"line {self.line}" + f", column {self.column + 1}" * (self.column > self.indent)


def split_records(pieces: Iterable[str]) -> Iterator[Record]:
    """Yields the records of a text. A piece of it may have a newline only at its end."""
    splitter, rest = _Splitter(), ""
    for piece in pieces:
        rest = splitter.feed(rest + piece)
        if splitter.found:
            yield from splitter.found
            splitter.found.clear()
    splitter.finish(rest)
    yield from splitter.found


class _Splitter:
    def __init__(self) -> None:
        self.found: list[Record] = []
        self._line, self._column = 1, 0  # of the start of the text that is being fed
        self._indent: int | None = None  # None until the line has more than space
        self._in_damage = False
        self._in_array = False  # whose items are the records
        self._unclosed: _Opening | None = None  # its start, unless it is known to be damaged

        # The record so far.
        self._parts: list[str] = []
        self._length = 0
        self._open: list[_Opening] = []
        self._in_string = False
        self._last = ""  # its last character, other than space
        self._tail: _Opening | None = None  # an object at its end that may be a record of its own

    def feed(self, text: str) -> str:
        """Takes a line or a part of one. Returns what can't be judged until more comes."""
        ends_line = text.endswith("\n")
        at, end = 0, len(text) if ends_line else len(text) - _LOOKAHEAD
        if self._indent is None:
            at = _end_of(_SPACE, text, 0)
            self._column -= text.count("\ufeff", 0, at)
            if at < end:
                self._start_line(text, at)
        while at < end:
            if self._in_string:
                at = self._read_string(text, at, end)
            elif self._open:
                at = self._read_record(text, at, end)
            else:
                at = self._read_between(text, at, end)
        if ends_line:
            if self._open and self._indent is None:
                self._keep("\n")
            self._line, self._column, self._indent = self._line + 1, 0, None
            return ""
        self._column += at
        return text[at:]

    def finish(self, rest: str) -> None:
        self.feed(rest + "\n")
        if self._open:
            self._tear()
        elif self._unclosed:
            self._add_damage(self._unclosed, "starts an array that is never closed")

    def _start_line(self, text: str, at: int) -> None:
        self._indent = indent = self._column + at
        if self._open and text[at] == "{" and indent <= self._open[0].indent:
            # An object within the record would be further in, unless its indent is 0.
            outer, parent = self._open[0], self._open[-1]
            is_flat = parent.line > outer.line and parent.indent <= outer.indent
            if not is_flat or text[at + 1] == '"':
                self._tear()
        if not self._open and indent == 0 and text[at] not in '}]"':
            self._in_damage = False

    def _read_between(self, text: str, at: int, end: int) -> int:
        """Reads up to the start of the next record."""
        if (at := _end_of(_SPACE, text, at)) >= end:
            return at
        match text[at]:
            case "{":
                self._push(text, at)
            case "[" if not (self._in_array or self._in_damage):
                self._in_array, self._unclosed = True, self._opening(text, at)
            case "]" if self._in_array and not self._in_damage:
                self._in_array, self._unclosed = False, None
            case ",":
                pass
            case _:
                self._add_damage(self._opening(text, at), "is not a JSON object")
                return start if (start := text.find("{", at, end)) >= 0 else end
        return at + 1

    def _read_record(self, text: str, at: int, end: int) -> int:
        """Reads up to and with the next bracket, or the start of a string that does not end."""
        if (stop := _end_of(_UP_TO_BRACKET, text, at)) > at:
            if last := text[at:stop].rstrip()[-1:]:
                self._last, self._tail = last, None
            self._keep(text[at:stop])
            if stop >= end or not self._open:
                return stop
        match text[stop]:
            case '"':
                self._in_string, self._last, self._tail = True, '"', None
                self._keep('"')
            case "{" if not self._expects_value():
                self._tear()
                return stop
            case "{" | "[":
                self._push(text, stop)
            case bracket:
                self._pop(bracket)
        return stop + 1

    def _read_string(self, text: str, at: int, end: int) -> int:
        stop = _end_of(_IN_STRING, text, at)
        if stop < end:  # it ends here, or was torn
            self._in_string = False
            stop += text[stop] == '"'
        self._keep(text[at:stop])
        return stop

    def _expects_value(self) -> bool:
        return self._last in (("[", ",") if self._open[-1].bracket == "[" else (":",))

    def _opening(self, text: str, at: int) -> _Opening:
        column = self._column + at
        return _Opening(text[at], self._line, column, self._indent or 0, len(self._parts))

    def _push(self, text: str, at: int) -> None:
        self._open.append(self._opening(text, at))
        self._last, self._tail = text[at], None
        if len(self._open) > MAX_DEPTH:
            self._drop(f"is nested more than {MAX_DEPTH} deep")
        else:
            self._keep(text[at])

    def _pop(self, bracket: str) -> None:
        if len(self._open) == 1:
            self._add_record(self._open[0], "".join(self._parts) + bracket)
            self._reset()
            return
        inner = self._open.pop()
        stands_alone = inner.line == self._line or (self._indent or 0) <= self._open[0].indent
        self._last, self._tail = bracket, inner if stands_alone and inner.bracket == "{" else None
        self._keep(bracket)

    def _keep(self, text: str) -> None:
        self._parts.append(text)
        self._length += len(text)
        if self._length >= MAX_RECORD_LENGTH:
            self._drop(f"is longer than {MAX_RECORD_LENGTH} characters")

    def _tear(self) -> None:
        """Ends a record that was cut short.

        If it was cut where a value was due, it has taken the next record for that value.
        """
        tail, parts = self._tail, self._parts
        self._drop("is not valid JSON: it is cut short")
        if tail:
            self._add_record(tail, "".join(parts[tail.part :]))

    def _drop(self, problem: str) -> None:
        if _RECEIPT in "".join(self._parts):
            self._in_damage = False  # it is another record, and not the rest of the last
        self._add_damage(self._open[0], problem)
        self._reset()

    def _reset(self) -> None:
        self._parts, self._length, self._open = [], 0, []
        self._in_string, self._tail = False, None

    def _add_record(self, start: _Opening, text: str) -> None:
        if not self._in_damage or _RECEIPT in text:
            self.found.append(Record(start.place, text))
            self._in_damage = False

    def _add_damage(self, start: _Opening, problem: str) -> None:
        if not self._in_damage:
            self.found.append(Record(start.place, problem=problem))
        self._in_damage, self._unclosed = True, None


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
