"""Takes a reply's thinking apart from its answer, as the text arrives."""

import re
from collections import deque

from gateway.text.markers import finder
from gateway.thinking.styles import Phase

_LEAD = re.compile(r"[ \n]{0,2}")  # before the opener. worker.proto and grammar.py have it too.
_MOST_NEWLINES_AFTER = 2  # the closer


class Splitter:
    """Splits at an opener that starts the reply, and at the first closer after it.

    The markers are dropped, with a newline on the inner side of each and two after the closer.
    With `keeps_markers`, nothing is.
    """

    def __init__(self, opener: str, closer: str, phase: Phase, keeps_markers: bool = False) -> None:
        self._opener, self._phase, self._keeps_markers = opener, phase, keeps_markers
        self._closer_length = len(closer)
        self._find_closer = finder(closer, "\n" + closer).search
        self._held = ""
        self._newlines_to_drop = int(phase == "within" and not keeps_markers)
        self._recent_lengths = deque[int](maxlen=4 * len(closer))  # of the last tokens' texts
        self.num_tokens = 0  # of the thinking: those after the opener, and before the closer

    def feed(self, text: str, *, final: bool) -> tuple[str, str]:
        """Takes one token's text. Returns what is now known to be thinking, and to be answer."""
        if self._phase == "within":
            self.num_tokens += 1
            self._recent_lengths.append(len(text))
            return self._think(text, final)
        if self._phase == "before":
            return self._open(text, final)
        return "", self._without_newlines(text) if self._newlines_to_drop else text

    def _open(self, text: str, final: bool) -> tuple[str, str]:
        text, self._held = self._held + text, ""
        lead = _LEAD.match(text)
        start = lead.end() if lead else 0
        if text.startswith(self._opener, start):
            end = start + len(self._opener)
            self._phase, self._newlines_to_drop = "within", int(not self._keeps_markers)
            thought, answer = self._think(text[end:], final)
            return text[:end] * self._keeps_markers + thought, answer
        if self._opener.startswith(text[start:]) and not final:
            self._held = text
            return "", ""
        self._phase = "after"
        return "", text

    def _think(self, text: str, final: bool) -> tuple[str, str]:
        if self._newlines_to_drop:
            text = self._without_newlines(text)
        text, self._held = self._held + text, ""
        found = self._find_closer(text)
        if not found or (final and not found[1]):
            return text, ""
        if not found[1]:
            self._held = found[0]
            return text[: found.start()], ""
        self._uncount(len(text) - found.end() + self._closer_length)
        self._phase = "after"
        if self._keeps_markers:
            return text[: found.end()], text[found.end() :]
        self._newlines_to_drop = _MOST_NEWLINES_AFTER
        return text[: found.start()], self._without_newlines(text[found.end() :])

    def _uncount(self, length: int) -> None:
        """Stops counting the tokens that hold any of so many last characters."""
        while self._recent_lengths and length > 0:
            length -= self._recent_lengths.pop()
            self.num_tokens -= 1

    def _without_newlines(self, text: str) -> str:
        count = min(len(text) - len(text.lstrip("\n")), self._newlines_to_drop)
        self._newlines_to_drop = 0 if count < len(text) else self._newlines_to_drop - count
        return text[count:]
