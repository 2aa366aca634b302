"""Drafting under the ratio rule, where the drafts decide the reply.

After its first token, a sequence is verified only with the whole draft that it would get alone.
Whatever would have cost the coupled rule a draft, costs this one a wait.
"""

import logging
import time

import grpc

from gateway.config import GatewayConfig
from gateway.drafting import Drafting
from gateway.links import DrafterLink
from gateway.planning import DraftPlan
from gateway.sequence import Sequence
from seedspec.errors import RequestError
from seedspec.protocol import ProposeEntry, Refusal, RefusalReason, SequenceUpdate

logger = logging.getLogger(__name__)


class RatioDrafting(Drafting):
    def __init__(self, links: list[DrafterLink], config: GatewayConfig) -> None:
        super().__init__(links, config)
        self._length = config.draft.fixed_length or 0
        self._wait_seconds = config.verifier_wait_seconds
        self._unserved_since: dict[Sequence, float] = {}
        self._overflowed = False

    def lookahead(self, sequence: Sequence) -> int:
        return max(min(self._length, sequence.reply.tokens_left - 1), 0)

    def awaits_draft(self, sequence: Sequence) -> bool:
        placement = self._placements.get(sequence)
        return sequence.reply.num_tokens > 0 and not (placement and placement.is_whole)

    def take_overflow(self) -> bool:
        overflowed, self._overflowed = self._overflowed, False
        return overflowed

    def undrafted(self, decoding: list[Sequence]) -> list[Sequence]:
        waiting = []
        for sequence in filter(self.awaits_draft, decoding):
            if self._place(sequence):
                waiting.append(sequence)
            else:
                self._wait_for_drafter(sequence)
        return waiting

    async def propose(self, undrafted: list[Sequence], plan: DraftPlan) -> None:
        await super().propose(undrafted, plan)
        for sequence in undrafted:
            if (placement := self._placements.get(sequence)) and placement.link.info:
                self._unserved_since.pop(sequence, None)
            else:
                self._wait_for_drafter(sequence)

    def forget(self, sequence: Sequence) -> None:
        super().forget(sequence)
        self._unserved_since.pop(sequence, None)

    def _ask(self, sequence: Sequence, update: SequenceUpdate, plan: DraftPlan) -> ProposeEntry:
        """The reply's last token is drafted too, so that `max_tokens` only cuts a reply short."""
        wanted = min(self._length, sequence.reply.tokens_left)
        return ProposeEntry(update, wanted, with_proposals=True, hidden_state=sequence.hidden_state)

    def _handle_refusal(self, sequence: Sequence, refusal: Refusal) -> None:
        match refusal.reason:
            case RefusalReason.NO_ROOM:
                self._overflowed = True
                sequence.park()
            case RefusalReason.NOT_READY:
                sequence.park()
            case RefusalReason.GRAMMAR:
                sequence.fail_by_grammar(refusal.message)
            case _:
                logger.error("a drafter failed sequence %s: %s", sequence.id, refusal.message)
                cause = f"the drafter failed: {refusal.message}"
                sequence.fail(RequestError(grpc.StatusCode.INTERNAL, cause))

    def _wait_for_drafter(self, sequence: Sequence) -> None:
        now = time.monotonic()
        if now - self._unserved_since.setdefault(sequence, now) >= self._wait_seconds:
            cause = "the drafter is gone, and --acceptance ratio can't go on without it"
            sequence.fail(RequestError(grpc.StatusCode.UNAVAILABLE, cause))
        sequence.park()
