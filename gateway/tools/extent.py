"""Finds where a JSON object ends, while its text is still arriving."""

import re

# Python's decoder gives up at a depth that depends on the caller's stack, which no reply may.
MAX_DEPTH = 500

_IN_STRING = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)
_SIGNIFICANT = re.compile(r"[^\s,:0-9+\-.Eaeflnrstu]")  # all but space, commas, numbers and words


class Extent:
    """Follows one object's brackets and strings. It reads each character once, where decoding the
    object after every token would take time quadratic in its length.
    """

    def __init__(self) -> None:
        self.is_closed = False
        self.is_hopeless = False  # no more text could make it JSON that we read
        self._length = 0  # of what has been read
        self._depth = 0
        self._in_string = False

    def read(self, text: str, start: int) -> None:
        """Reads on in the object at `start`, whose text has only grown since the last call."""
        at = start + self._length
        while not (self.is_closed or self.is_hopeless):
            if self._in_string:
                at = skip(_IN_STRING, text, at)
                if not text.startswith('"', at):
                    break
                self._in_string, at = False, at + 1
            elif found := _SIGNIFICANT.search(text, at):
                self._take(found[0])
                at = found.end()
            else:
                at = len(text)
                break
        self._length = at - start

    def _take(self, character: str) -> None:
        self._in_string = character == '"'
        self._depth += (character in "{[") - (character in "}]")
        self.is_closed = self._depth == 0
        self.is_hopeless = character not in '"{[]}' or self._depth > MAX_DEPTH


def skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    """Returns the position after what the pattern matches at `start`."""
    match = pattern.match(text, start)
    return match.end() if match else start
