"""Collects the rules of a grammar for calls."""

from gateway.text.lark import literal, marker
from gateway.text.markers import SpecialTokens
from gateway.tools.styles import ID
from seedspec.errors import InvalidRequestError
from seedspec.model.grammar import MAX_GRAMMAR_BYTES

_ANY = "/(?s:.*)/"
_MOST_WRITTEN = 16 * MAX_GRAMMAR_BYTES  # with repeats: each argument may refer to one long schema


class Rules:
    """Each method returns a sequence to use in a rule, and adds the rules that it needs."""

    def __init__(self, special: SpecialTokens) -> None:
        self._special = special
        self._names: dict[tuple[str, str], str] = {}
        self._size = 0
        self.lines: list[str] = []

    def add(self, source: str, kind: str = "call", attribute: str = "") -> str:
        """Returns the name of a rule with that right-hand side. A `kind` in capitals makes it a
        terminal.
        """
        self._size += len(source)
        if self._size > _MOST_WRITTEN:
            problem = f"their grammar is too large: it may have {MAX_GRAMMAR_BYTES} bytes"
            raise InvalidRequestError("tools", problem)
        if (key := (kind, source)) not in self._names:
            name = self._names[key] = f"{kind}_{len(self._names)}"
            self.lines.append(f"{name}{attribute}: {source}")
        return self._names[key]

    def text(self, text: str) -> str:
        """Returns a part of a style."""
        return " /[A-Za-z0-9_-]{1,40}/ ".join(marker(it, self._special) for it in text.split(ID))

    def first_text(self, text: str) -> str:
        """Returns what a marker has before its first special token."""
        return start if isinstance(start := self._special.split(text)[0], str) else ""

    def text_without(self, end: str) -> str:
        """Returns any text in which a marker is not spelt out."""
        holder = self.add(f"{_ANY} {literal(end)} {_ANY}", "CALL")
        return self.add(f"{_ANY} & ~{holder}", "CALL")

    def through(self, end: str) -> str:
        """Returns any text up to the first marker, and the marker."""
        if (start := self.first_text(end)) == end:
            return self.add(f"{_ANY} {literal(end)}", attribute="[lazy]")
        # The parser would take a special token's name, spelt out, for the token.
        text = self.text_without(end)
        if start:  # the lexer would not give it back
            ending = self.add(f"{_ANY} {literal(start)}", "CALL")
            text, end = self.add(f"{text} & {ending}", "CALL"), end.removeprefix(start)
        return f"{text} {self.text(end)}"
