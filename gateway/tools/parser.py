"""Takes the tool calls out of a reply's text, as it arrives."""

import re

from gateway.tools.call_reader import CallReader
from gateway.tools.calls import Calls
from gateway.tools.cursor import SPACE, Cursor, Reading
from gateway.tools.offer import ToolOffer

_BLANKS = " \t\r\n"
_GAP_AFTER_BARE_CALL = re.compile(f"[{_BLANKS};]*")  # Llama 3 puts semicolons between its calls


class CallParser:
    """Takes tool calls out of a reply's text as it streams, and gives them to `calls`.

    Text that may be a call is held until the call begins. If it turns out not to be a call of an
    offered tool, it is released as text. Only the space around calls is dropped.
    """

    def __init__(self, offer: ToolOffer, calls: Calls) -> None:
        self._cursor, self._calls = Cursor(), calls
        styles = [offer.style, None if offer.needs_grammar else offer.style.also]
        readers = [CallReader(it, offer, self._cursor, calls) for it in styles if it]
        self._marked = [reader for reader in readers if reader.opener]
        self._bare = [reader for reader in readers if not reader.opener]
        self._released: list[str] = []
        self._space: list[str] = []  # after the released text. It is dropped if a call follows.
        self._reading = self._read()

    def feed(self, text: str, *, final: bool) -> str:
        """Returns the text that is now known to be no call."""
        shortcut = self._cursor.shortcut
        if shortcut and not final and not shortcut[0](text):
            shortcut[1](text)
        else:
            self._cursor.add(text, final)
            next(self._reading, None)
        if not self._released:
            return ""
        released = "".join(self._released)
        self._released.clear()
        return released

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        while True:  # at the reply's start, or just after calls
            has_calls = self._calls.count > 0
            gap = yield from cursor.span(
                _GAP_AFTER_BARE_CALL if has_calls and self._bare else SPACE
            )
            if has_calls and not (yield from cursor.peek()):
                return
            if not (yield from self._read_calls(self._bare)):
                self._release(gap)
                if not (yield from self._read_text_and_calls()):
                    self._released += self._space
                    return

    def _read_text_and_calls(self) -> Reading[bool]:
        """Reads to the end of the next calls, and returns whether there were any."""
        openers = tuple(reader.opener for reader in self._marked)
        while (yield from self._cursor.until(openers, self._release)):
            if (yield from self._read_calls(self._marked)):
                self._space.clear()
                return True
            self._release(self._cursor.skip(1))
        return False

    def _read_calls(self, readers: list[CallReader]) -> Reading[bool]:
        for reader in readers:
            if (yield from reader.read()):
                return True
        return False

    def _release(self, text: str) -> None:
        if words := text.rstrip(_BLANKS):
            if self._space:
                self._released += self._space
                self._space.clear()
            self._released.append(words)
        if len(words) < len(text):
            self._space.append(text[len(words) :])
