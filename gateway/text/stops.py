"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Holds back text for as long as it may be the start of a stop string."""

    def __init__(self, stops: Sequence[str], keeps_stop: bool = False) -> None:
        self._stops, self._keeps_stop = stops, keeps_stop
        self._held = ""
        self.matched = ""  # the stop that has been found

    def feed(self, text: str, *, may_stop: bool = True) -> str:
        """Returns the text that is now safe to send.

        If `text` completes several stops, the one that starts earliest wins, and of those the
        shortest. Without `may_stop`, those that it completes are passed over for good.
        """
        if not self._stops:
            return text
        num_old, text, self._held = len(self._held), self._held + text, ""
        found = ((text.find(stop, max(num_old - len(stop) + 1, 0)), stop) for stop in self._stops)
        if may_stop and (matches := [each for each in found if each[0] >= 0]):
            start, self.matched = min(matches)
            return text[:start] + self.matched * self._keeps_stop
        for start in range(len(text)):
            tail = text[start:]
            if any(stop.startswith(tail) and stop != tail for stop in self._stops):
                self._held = tail
                return text[:start]
        return text

    def flush(self) -> str:
        """Returns the text that was still held when the reply ended for another reason."""
        held, self._held = self._held, ""
        return held
