"""How the gateways that share a verifier share its pages. verify.proto documents each field."""

import time
from dataclasses import dataclass
from typing import NamedTuple

from seedspec.v1 import verify_pb2

# A claim lapses when its gateway has been silent for both so long and so many of others' rounds.
_LAPSE_SECONDS, _LAPSE_ROUNDS = 3.0, 8
_MOST_PAGES = 2**32 - 1


class Claim(NamedTuple):
    """The free pages that one gateway asks the others to leave alone."""

    owed_pages: int = 0
    wanted_pages: int = 0
    priority: int = 0
    waited_seconds: float = 0.0

    def encode(self) -> verify_pb2.Claim | None:
        return None if self is NO_CLAIM else verify_pb2.Claim(**self._asdict())

    @staticmethod
    def decode(claim: verify_pb2.Claim) -> "Claim":
        return Claim(claim.owed_pages, claim.wanted_pages, claim.priority, claim.waited_seconds)


NO_CLAIM = Claim()


@dataclass(frozen=True, slots=True)
class _Standing:
    claim: Claim
    made_at: float
    round_number: int

    @property
    def rank(self) -> tuple[int, float]:
        return self.claim.priority, self.made_at - self.claim.waited_seconds


class Claims:
    """A verifier's record of each gateway's latest claim.

    Without it, a gateway with short requests would take each page as it came free, and another's
    long prompt would never see enough of them.
    """

    def __init__(self) -> None:
        self._standing: dict[str, _Standing] = {}
        self._num_rounds = 0

    def note(self, gateway_id: str, claim: Claim, heard_at: float) -> Claim:
        """Records a round's claim. Returns the sum of the others' that its gateway must respect."""
        self._num_rounds += 1
        self._standing.pop(gateway_id, None)
        for name, other in list(self._standing.items()):
            is_old = time.monotonic() - other.made_at > _LAPSE_SECONDS
            if is_old and self._num_rounds - other.round_number > _LAPSE_ROUNDS:
                del self._standing[name]
        others, own = list(self._standing.values()), _Standing(claim, heard_at, self._num_rounds)
        if claim.owed_pages or claim.wanted_pages:
            self._standing[gateway_id] = own
        if not others:
            return NO_CLAIM
        ahead = [it.claim for it in others if not claim.wanted_pages or it.rank < own.rank]
        return Claim(
            min(sum(it.claim.owed_pages for it in others), _MOST_PAGES),
            min(sum(it.wanted_pages for it in ahead), _MOST_PAGES),
            min((it.priority for it in ahead if it.wanted_pages), default=0),
        )
