"""Tells a round that has hung from one that is only slow."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_LEAST_SECONDS = 10.0
_MARGIN = 4  # times the longest round so far


class StallWatch:
    """Times one worker's rounds. A round has stalled once it is far longer than any before it."""

    def __init__(self) -> None:
        self.started_at: float | None = None  # of the round in progress
        self._longest = 0.0

    @property
    def has_stalled(self) -> bool:
        started_at = self.started_at
        return started_at is not None and time.monotonic() - started_at > self._patience

    @contextmanager
    def round(self) -> Iterator[None]:
        self.started_at = started_at = time.monotonic()
        try:
            yield
            # A hang that ended must not pass for a slow machine's usual round.
            self._longest = max(self._longest, min(time.monotonic() - started_at, self._patience))
        finally:
            self.started_at = None

    @property
    def _patience(self) -> float:
        return max(_LEAST_SECONDS, _MARGIN * self._longest)
