"""Reads a run of calls in one style."""

import json
import re
from functools import partial

from gateway.tools.calls import Calls
from gateway.tools.cursor import NAME, SPACE, Cursor, Reading
from gateway.tools.offer import ToolOffer
from gateway.tools.schemas import Parameter, parameter_of
from gateway.tools.styles import (
    ID,
    TAG,
    CallStyle,
    JsonCall,
    LiteralArguments,
    XmlArguments,
    atoms,
)
from gateway.tools.values import SCALAR, WORD, copy_json, read_literal
from gateway.tools.xml_arguments import XmlReader
from seedspec.types import Tool


class CallReader:
    """A call begins when the name of an offered tool has been read and its arguments have opened.
    Until then the cursor has a mark to go back to, and from then on it is a call whatever follows.
    """

    def __init__(self, style: CallStyle, offer: ToolOffer, cursor: Cursor, calls: Calls) -> None:
        self.opener = style.opener
        self._syntax, self._offer, self._cursor, self._calls = style.syntax, offer, cursor, calls
        self._tools = {tool.name: tool for tool in offer.tools}
        self._parameters: dict[tuple[str, str], Parameter] = {}
        self._head, self._neck, self._tail = map(atoms, (style.head, style.neck, style.tail))
        self._between = None if style.between is None else atoms(style.between)
        self._followers = [*self._tail[:1], *(self._between or ())[:1]]  # of a call's arguments
        closer = next((atom for atom in self._tail if TAG.fullmatch(atom) or atom == "`"), "")
        self._stops = tuple(filter(None, (style.opener, closer)))

    def read(self) -> Reading[bool]:
        """Reads the calls that come next. If there is none, it returns False, and has not moved."""
        if not (yield from self._read_call(self._head)):
            return False
        while self._between is not None and (yield from self._read_call(self._between)):
            pass
        cursor = self._cursor
        for atom in self._tail:  # as much of it as the model wrote
            cursor.mark()
            if not (yield from cursor.take_atoms([atom])) and not cursor.is_at_end:
                cursor.rewind()
                break
            cursor.unmark()
        return True

    def _read_call(self, before: list[str]) -> Reading[bool]:
        cursor, count = self._cursor, self._calls.count
        cursor.mark()
        if (yield from cursor.take_atoms(before)):
            if isinstance(self._syntax, JsonCall):
                yield from self._read_object(self._syntax)
            else:
                yield from self._read_named()
        if self._calls.count == count:
            cursor.rewind()
        return self._calls.count > count

    def _begin(self, name: str) -> None:
        self._cursor.unmark()
        self._calls.begin(name)

    def _sees(self, *choices: str) -> Reading[bool]:
        yield from self._cursor.span(SPACE)
        for choice in choices:
            if (yield from self._cursor.sees(choice)):
                return True
        return False

    def _read_named(self) -> Reading[None]:
        """Reads a call whose name comes before its arguments."""
        cursor, syntax, sink, neck = self._cursor, self._syntax, self._calls.extend, self._neck
        yield from cursor.span(SPACE)
        if not (tool := self._tools.get((yield from cursor.span(NAME)))):
            return
        if neck[1:2] == [ID] and not (yield from self._sees(neck[0])):
            neck = neck[2:]  # models leave out the id that their template shows
        if isinstance(syntax, XmlArguments):
            openers = [atoms(syntax.before_key)[0], *self._followers]
        else:
            openers = [syntax.opener if isinstance(syntax, LiteralArguments) else "{"]
        if not ((yield from cursor.take_atoms(neck)) and (yield from self._sees(*openers))):
            return
        self._begin(tool.name)
        if isinstance(syntax, XmlArguments):
            is_enforced = (self._offer.required or tool.strict) and bool(
                (tool.parameters or {}).keys() & {"properties", "required"}
            )
            reader = XmlReader(cursor, sink, syntax, partial(self._parameter, tool), is_enforced)
            yield from reader.read(self._followers)
        elif isinstance(syntax, LiteralArguments):
            yield from read_literal(cursor, sink, syntax.quote, is_call=True)
        else:
            yield from copy_json(cursor, sink, self._stops)
        self._calls.end()

    def _parameter(self, tool: Tool, key: str) -> Parameter:
        """Describes an argument once in a reply, since its schema may be long."""
        if (tool.name, key) not in self._parameters:
            self._parameters[tool.name, key] = parameter_of(tool.parameters, key)
        return self._parameters[tool.name, key]

    def _read_object(self, syntax: JsonCall) -> Reading[None]:
        """Reads a call that is one JSON object."""
        cursor, calls = self._cursor, self._calls
        argument_keys = {"arguments", "parameters", syntax.arguments_key}
        # With no marker, only its shape tells a call from other JSON.
        shape = {*argument_keys, syntax.name_key, "type", *re.findall(r"\w+", syntax.before_name)}
        name, arguments, before = None, None, "{"
        while name is None or arguments is None:
            if (key := (yield from self._read_key(before))) is None:
                if name and self.opener and (yield from self._ends_here()):
                    self._begin(name)
                    calls.extend("{}")
                    calls.end()
                return
            if not (self.opener or key in shape):
                return
            if key in argument_keys and not (yield from self._sees("{")):
                return
            if key in argument_keys and name:
                break
            if (value := (yield from self._read_value())) is None:
                return
            if key == syntax.name_key and (name := _string(value)) not in self._tools:
                return
            arguments, before = value if key in argument_keys else arguments, ","
        assert name
        self._begin(name)
        calls.extend(arguments or "")
        is_whole = arguments or (yield from copy_json(cursor, calls.extend, self._stops))
        calls.end()
        if is_whole:
            yield from self._pass_other_members()

    def _ends_here(self) -> Reading[bool]:
        """Passes the brace of a call that has no arguments, if the call ends as its style does."""
        if not (yield from self._cursor.take("}")):
            return False
        if not self._tail or (yield from self._sees(*self._followers)):
            return True
        yield from self._cursor.take_atoms(self._tail[:1])
        return self._cursor.is_at_end

    def _pass_other_members(self) -> Reading[None]:
        """Passes the rest of a call's object. If that is malformed, it is left to be text."""
        cursor = self._cursor
        cursor.mark()
        while (yield from self._read_key(",")) is not None:
            if (yield from self._read_value()) is None:
                break
        if (yield from cursor.take("}")) or cursor.is_at_end:
            cursor.unmark()
        else:
            cursor.rewind()

    def _read_key(self, before: str) -> Reading[str | None]:
        cursor = self._cursor
        if not ((yield from cursor.take_atoms(before)) and (yield from self._sees('"'))):
            return None
        key = _string((yield from self._read_value()) or "")
        return key if (yield from cursor.take_atoms(":")) else None

    def _read_value(self) -> Reading[str | None]:
        """Returns a member's value as it is written."""
        if not (yield from self._sees(*'"{[')):
            word = yield from self._cursor.span(WORD)
            return word if SCALAR.fullmatch(word) else None
        # These stops end an attempt before the next one starts, unless it is in a string. So no
        # text is read by more than two attempts.
        parts: list[str] = []
        is_whole = yield from copy_json(self._cursor, parts.append, (*self._stops, "\\"))
        return "".join(parts) if is_whole else None


def _string(text: str) -> str | None:
    try:
        return str(json.loads(text)) if text.startswith('"') else None
    except ValueError:
        return None
