"""The policies that a gateway's requests are using, and the pause that keeps them waiting."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

from gateway.policies.policy import Policy
from seedspec.errors import RequestError


@dataclass(eq=False)
class Hold:
    """One request's use of a policy. It lasts until the request's replies have ended."""

    digests: Collection[str] = ()
    error: RequestError | None = None  # why it was aborted
    on_abort: Callable[[RequestError], None] | None = None


class Holds:
    """Counts the requests on each base and adapter, so that the verifiers keep those loaded."""

    def __init__(self) -> None:
        self.is_paused = False  # no request starts
        self.keeps_replies = False  # nor does one that has started go on
        self.leaving: frozenset[str] = frozenset()  # the bases whose room an update needs
        self._holds: set[Hold] = set()
        self._counts = Counter[str]()

    def __len__(self) -> int:
        return len(self._holds)

    @property
    def digests(self) -> set[str]:
        return {*self._counts}

    def take(self, hold: Hold, digests: Collection[str]) -> None:
        """Makes a request hold these in place of what it did. Raises if it has been aborted."""
        if hold.error:
            raise hold.error
        self.release(hold)
        hold.digests = digests
        self._counts.update(digests)
        self._holds.add(hold)

    def release(self, hold: Hold) -> None:
        if hold in self._holds:
            self._holds.remove(hold)
            self._counts -= Counter(hold.digests)

    def abort(self, condition: Callable[[Hold], bool], error: RequestError) -> int:
        """Ends the requests whose holds meet a condition, and returns how many."""
        aborted = list(filter(condition, self._holds))
        for hold in aborted:
            hold.error = error
            self.release(hold)
            if hold.on_abort:
                hold.on_abort(error)
        return len(aborted)

    def is_kept(self, policy: Policy) -> bool:
        """Returns whether a pause stops the policy's replies.

        Those on a base that is leaving go on, or the update that they wait for would wait for them.
        """
        return self.keeps_replies and policy.base.digest not in self.leaving
