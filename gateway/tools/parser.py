"""Takes the tool calls out of a reply's text, as it arrives."""

import json
import re
from collections.abc import Iterator
from typing import NoReturn

from gateway.tools.calls import Calls
from gateway.tools.extent import Extent, skip
from gateway.tools.offer import ToolOffer

_SPACE = re.compile(r"\s*")
_BETWEEN_MEMBERS = re.compile(r"[\s,:]*")


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


_DECODER = json.JSONDecoder(parse_constant=_not_json)


class _Unfinished(Exception):
    """The text so far may yet become a call."""


class CallParser:
    """Takes tool calls out of a reply's text as it streams.

    Text that may be a call is held until it is one. If it turns out not to be a well-formed call of
    an offered tool, it is released as text, so nothing that the model wrote is lost but the space
    around calls.
    """

    def __init__(self, offer: ToolOffer, calls: Calls) -> None:
        self._style = offer.style
        self._names = [tool.name for tool in offer.tools]
        self._calls = calls
        self._held = ""
        self._extent = Extent()  # of the JSON of the call that is being read
        self._after_text = False  # as against at the start, or just after a call
        self.num_calls = 0

    def feed(self, text: str, *, final: bool) -> str:
        """Returns the text that is now known to be no call."""
        self._held += text
        released = ""
        while (start := self._find_opener()) is not None:
            before = self._held[:start].rstrip(self._separators)
            released += self._release(len(before))
            start -= len(before)
            try:
                call = self._take_call(start + len(self._style.opener), final)
            except _Unfinished:
                return released
            self._extent = Extent()
            if not call:
                released += self._release(start + 1)
        if (
            final
            and not self._after_text
            and self.num_calls
            and not self._held.strip(self._separators)
        ):
            self._held = ""
        return released + self._release(len(self._held) if final else self._num_safe())

    def _find_opener(self) -> int | None:
        if self._style.opener:
            start = self._held.find(self._style.opener)
            return start if start >= 0 else None
        start = len(self._held) - len(self._held.lstrip(self._separators))
        return start if not self._after_text and self._held.startswith("{", start) else None

    @property
    def _separators(self) -> str:
        """What is dropped next to a call. Llama 3 puts semicolons between its calls."""
        return " \t\r\n;" if self.num_calls and not self._style.opener else " \t\r\n"

    def _num_safe(self) -> int:
        """Returns how much of the held text can't be the start of an opener, or the space before
        one.
        """
        held, opener = self._held, self._style.opener
        if not opener:
            return len(held) if self._after_text or held.strip(self._separators) else 0
        partial = next(n for n in reversed(range(len(opener))) if held.endswith(opener[:n]))
        return len(held[: len(held) - partial].rstrip(self._separators))

    def _release(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        self._after_text |= bool(text)
        return text

    def _take_call(self, start: int, final: bool) -> bool | None:
        """Reads the call whose JSON is at `start`. None if it is no call."""
        held, closer = self._held, self._style.closer
        start = skip(_SPACE, held, start)
        if held[start : start + 1] not in ("", "{"):
            return None
        self._extent.read(held, start)
        if not self._extent.is_closed:
            if final or self._extent.is_hopeless:
                return None
            raise _Unfinished
        try:
            body, end = _DECODER.raw_decode(held, start)
        except ValueError:
            return None
        if body.get("name") not in self._names:
            return None
        if closer:
            end = skip(_SPACE, held, end)
            written = held[end : end + len(closer)]
            if not closer.startswith(written):
                return None
            if written != closer and not final:
                raise _Unfinished
            end += len(written)
        elif body.keys() - {"name", "type"} not in ({"arguments"}, {"parameters"}):
            return None  # with no marker, only its shape tells a call from other JSON

        members = dict(_members(held, start))
        arguments = members.get("arguments", members.get("parameters", "{}"))
        if not arguments.startswith("{"):
            return None
        self._held, self._after_text = held[end:], False
        self.num_calls += 1
        self._calls.begin(body["name"])
        self._calls.extend(arguments)
        self._calls.end()
        return True


def _members(text: str, start: int) -> Iterator[tuple[str, str]]:
    """Yields the keys of a valid JSON object, each with its value as it was written, digit for
    digit.
    """
    at = skip(_BETWEEN_MEMBERS, text, start + 1)
    while text[at] != "}":
        key, at = _DECODER.raw_decode(text, at)
        first = skip(_BETWEEN_MEMBERS, text, at)
        _, at = _DECODER.raw_decode(text, first)
        yield key, text[first:at]
        at = skip(_BETWEEN_MEMBERS, text, at)
