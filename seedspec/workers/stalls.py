"""Tells a round that has hung from one that is only slow."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

# The most keeps hangs that ended from passing for a slow machine's usual rounds.
_LEAST_SECONDS, _MOST_SECONDS = 10.0, 60.0
_MARGIN = 4  # times the longest round so far


class StallWatch:
    """Times one worker's rounds. A round has stalled once it is far longer than any before it."""

    def __init__(self) -> None:
        self._starts: list[float] = []  # of the rounds in progress
        self._longest = 0.0

    @property
    def started_at(self) -> float | None:
        """When the oldest round in progress began. Any thread may ask."""
        return next(iter(self._starts), None)

    @property
    def has_stalled(self) -> bool:
        if (started_at := self.started_at) is None:
            return False
        patience = min(max(_MARGIN * self._longest, _LEAST_SECONDS), _MOST_SECONDS)
        return time.monotonic() - started_at > patience

    @contextmanager
    def round(self) -> Iterator[None]:
        self._starts.append(started_at := time.monotonic())
        try:
            yield
            self._longest = max(self._longest, time.monotonic() - started_at)
        finally:
            self._starts.remove(started_at)
