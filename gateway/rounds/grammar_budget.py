"""Holds back replies with dear grammars, so that their matchers fit a budget in each worker."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Generic

from gateway.rounds.queue import S

CHEAP_BYTES = 8 << 20  # a reply whose matchers take no more is not counted, and never waits


class GrammarBudget(Generic[S]):
    """Stands before the queue, so a reply that waits here holds no place, page or turn in it.

    The first in priority goes first, and requests take turns, a reply at a time. None passes the
    one whose turn it is, however much that needs.
    """

    def __init__(self, num_bytes: int) -> None:
        self._num_bytes = num_bytes
        self._held: dict[object, deque[S]] = {}  # by request, in the order of their turns
        self._admitted: dict[S, int] = {}  # and their bytes, oldest first

    def __len__(self) -> int:
        return sum(map(len, self._held.values()))

    def __iter__(self) -> Iterator[S]:
        return chain.from_iterable(self._held.values())

    def hold(self, sequence: S) -> None:
        """Makes a sequence wait for its share. If it had one, it gives that up."""
        self._admitted.pop(sequence, None)
        self._held.setdefault(sequence.request_key, deque()).append(sequence)

    def admit(self) -> Iterator[S]:
        """Yields the sequences that now fit. One that needs more than the budget gets all of it."""
        while (sequence := self._next()) and self._fits(sequence):
            rest = self._held.pop(sequence.request_key)
            rest.popleft()
            if rest:
                self._held[sequence.request_key] = rest
            self._admitted[sequence] = sequence.grammar_bytes
            yield sequence

    def outranked(self) -> S | None:
        """Returns a sequence of a later priority whose share the next one needs, if any has."""
        if (first := self._next()) is None or self._fits(first):
            return None
        later = [it for it in self._admitted if it.priority > first.priority]
        return max(reversed(later), key=lambda it: it.priority, default=None)

    def remove_if(self, condition: Callable[[S], bool]) -> list[S]:
        """Removes and returns the held sequences that meet the condition."""
        if removed := list(filter(condition, self)):
            gone = set(removed)
            kept = [it for it in self if it not in gone]
            self._held.clear()
            for sequence in kept:
                self.hold(sequence)
        return removed

    def release(self, sequence: S) -> None:
        """Frees the share of a sequence that has left, if it had one."""
        self._admitted.pop(sequence, None)

    def _next(self) -> S | None:
        firsts = (waiting[0] for waiting in self._held.values())
        return min(firsts, key=lambda it: it.priority, default=None)

    def _fits(self, sequence: S) -> bool:
        used = sum(self._admitted.values())
        return not used or used + sequence.grammar_bytes <= self._num_bytes
