"""A bound on the bytes of one kind that all requests hold together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import grpc

from seedspec.errors import QUEUE_IS_FULL, RequestError

# A share up to this size always has room, so that large requests can't shut out ordinary ones.
# Connections and the queue bound how many there are.
_SMALL_BYTES = 32 << 10


def queue_is_full(held: str) -> RequestError:
    """Returns the refusal that is worth a retry."""
    cause = f"{QUEUE_IS_FULL}: it holds {held}; try again later"
    return RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, cause)


class Share:
    """One request's part of a budget."""

    def __init__(self, budget: "MemoryBudget") -> None:
        self.size = 0
        self.evict: Callable[[RequestError], None] | None = None  # ends its request, if that may be
        self.is_stalled: Callable[[], bool] = lambda: False  # whether it waits for its client
        self.is_open = True
        self._budget = budget

    def add(self, size: int) -> None:
        """Counts bytes that have been taken, or given back if `size` is negative.

        Past the limit, shares are evicted until the rest fit. This one may be among them.
        """
        if self.is_open:
            self.size += size
            self._budget.held += size
            if size > 0 and self._overflows():
                self._budget.make_room()

    def require(self, size: int) -> None:
        """Counts bytes as `add` does, and raises RequestError if no room could be made."""
        self.add(size)
        if self._overflows() or not self.is_open:
            raise self._budget.refusal(self.size)

    def reserve(self, size: int) -> None:
        """Counts bytes that are yet to be taken. It raises RequestError, and evicts nobody."""
        if size > _SMALL_BYTES and self._budget.held + size > self._budget.limit:
            raise self._budget.refusal(size)
        self.add(size)

    def close(self) -> None:
        self.add(-self.size)
        self.is_open, self.evict = False, None

    def _overflows(self) -> bool:
        return self.size > _SMALL_BYTES and self._budget.held > self._budget.limit


class MemoryBudget:
    def __init__(self, limit: int, what: str, spares_oldest: bool) -> None:
        """When it overflows, it evicts stalled shares, and then the youngest or the oldest."""
        self.limit, self.held = limit, 0
        self._what, self._spares_oldest = what, spares_oldest
        self._shares: dict[Share, None] = {}  # oldest first

    @contextmanager
    def share(self) -> Iterator[Share]:
        share = Share(self)
        self._shares[share] = None
        try:
            yield share
        finally:
            share.close()
            del self._shares[share]

    def make_room(self) -> None:
        shares = [it for it in self._shares if it.size > _SMALL_BYTES]
        if self._spares_oldest:
            shares.reverse()
        shares.sort(key=lambda it: -it.size if it.is_stalled() else 0)
        for share in shares:
            if self.held > self.limit and (evict := share.evict):
                error = self.refusal(share.size)
                share.close()
                evict(error)

    def refusal(self, size: int) -> RequestError:
        """Returns the error for a share of this size that has no room."""
        if size <= self.limit:
            return queue_is_full(f"its limit of {self.limit} bytes of {self._what}")
        cause = f"the request needs more than the gateway's {self.limit} bytes for {self._what}"
        return RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, cause)
