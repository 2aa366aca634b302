"""Reads a text that is still arriving.

A reader is a generator, which yields when it needs more text. So it is written as if it had the
whole text, and what it finds cannot depend on where that was cut.
"""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeAlias, TypeVar

from gateway.text.markers import finder
from gateway.tools.styles import ID

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

SPACE = re.compile(r"[ \t\r\n]*")
NAME = re.compile(r"[A-Za-z0-9_-]*")
_NOTHING = re.compile("(?!)")


class Cursor:
    """A place in a growing text. It keeps what it has passed only while it has a mark."""

    def __init__(self) -> None:
        self._text, self._at = "", 0
        self._is_final = False
        self._mark: int | None = None
        self._passed: list[str] = []  # between the mark and `_text`
        # While the reader only copies text: what would stop it, and where the text goes.
        self.shortcut: tuple[Callable[[str], object], Sink] | None = None

    def add(self, text: str, final: bool) -> None:
        if self._mark is not None:
            self._passed.append(self._text[self._mark : self._at])
            self._mark = 0
        self._text, self._at = self._text[self._at :] + text, 0
        self._is_final, self.shortcut = final, None

    @property
    def is_at_end(self) -> bool:
        """Whether the whole text has been passed. Ask it only after a look at what comes next."""
        return self._is_final and self._at == len(self._text)

    def mark(self) -> None:
        """Notes the place for `rewind`, instead of any earlier one."""
        self._mark, self._passed = self._at, []

    def unmark(self) -> None:
        self._mark, self._passed = None, []

    def rewind(self) -> None:
        assert self._mark is not None
        if self._passed:
            self._text = "".join(self._passed) + self._text
        self._at = self._mark
        self.unmark()

    def skip(self, count: int) -> str:
        """Passes and returns characters that have been seen."""
        self._at += count
        return self._text[self._at - count : self._at]

    def peek(self, count: int = 1) -> Reading[str]:
        """Returns the next characters, which are fewer only at the end."""
        while len(self._text) - self._at < count and not self._is_final:
            yield
        return self._text[self._at : self._at + count]

    def sees(self, literal: str) -> Reading[bool]:
        """Returns whether the literal comes next, as soon as that is known."""
        while not self._text.startswith(literal, self._at):
            if self._is_final or not self._is_within(literal):
                return False
            yield
        return True

    def _is_within(self, literal: str) -> bool:
        """Returns whether all the text that is left is a start of the literal."""
        return literal.startswith(self._text[self._at : self._at + len(literal) + 1])

    def take(self, literal: str) -> Reading[bool]:
        """Passes the literal, if it comes next."""
        if is_next := (yield from self.sees(literal)):
            self._at += len(literal)
        return is_next

    def take_atoms(self, atoms: Iterable[str]) -> Reading[bool]:
        """Passes a style's atoms, and the space before each. If one is missing, it stops there.

        It also passes one that the text ends within, so `is_at_end` tells cut from wrong.
        """
        for atom in atoms:
            yield from self.span(SPACE)
            if atom == ID:
                yield from self.span(NAME)
            elif not (yield from self.take(atom)):
                self._at = len(self._text) if self._is_within(atom) else self._at
                return False
        return True

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        """Passes and returns a run of characters, whose pattern is of the form `[...]*`."""
        parts = []
        while True:
            found = characters.match(self._text, self._at)
            assert found
            parts.append(self.skip(len(found[0])))
            if self._at < len(self._text) or self._is_final:
                return "".join(parts)
            yield

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Gives the sink all text before the first of the markers, and returns that marker without
        passing it. It returns "" if the text ends first.
        """
        search = (finder(*markers) if markers else _NOTHING).search
        while True:
            found = search(self._text, self._at)
            if text := self.skip((found.start() if found else len(self._text)) - self._at):
                sink(text)
            if found and found[1]:
                return found[1]
            if not self._is_final:
                if not found and self._mark is None:
                    self.shortcut = search, sink
                yield
            elif found:
                sink(self.skip(1))
            else:
                return ""
