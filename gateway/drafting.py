"""Gets drafts for a round. Nothing here can change a reply, or fail one."""

import asyncio
import logging
import operator
import time
from collections import Counter
from dataclasses import dataclass
from itertools import takewhile

from gateway.budget import CallBudget
from gateway.config import DraftSettings
from gateway.links import DrafterLink, WorkerError
from gateway.planning import DraftPlan, Planner
from gateway.sequence import Sequence
from seedspec.protocol import Draft, ProposeEntry, RefusalReason, Verdict
from seedspec.seat import Seat

logger = logging.getLogger(__name__)

# A drafter is several times smaller than its target, so it prefills in larger chunks.
_CHUNK_RATIO = 8
_USUAL_UPDATE = 2  # the most tokens that a round leaves a drafter behind: its last, and the bonus


@dataclass
class _Placement:
    link: DrafterLink
    num_cached_tokens: int = 0  # how many committed tokens the drafter is believed to hold
    draft: Draft | None = None  # from when it is asked for until its verdict
    given_up: bool = False


class Drafting:
    """A drafter first hears of a sequence after its first token, so that token never waits for
    the drafter's prefill.
    """

    def __init__(
        self, links: list[DrafterLink], settings: DraftSettings, prefill_chunk_tokens: int
    ) -> None:
        self._links = links
        self._settings = settings
        self._chunk_tokens = _CHUNK_RATIO * prefill_chunk_tokens
        self.planner = Planner(settings.num_draft_tokens)
        self._placements: dict[Sequence, _Placement] = {}

    def plan(self, streams: int, verifier: Seat) -> DraftPlan:
        seats = [link.info.seat for link in self._links if link.info]
        may_overlap = self._settings.overlap and all(map(verifier.is_apart_from, seats))
        return self.planner.plan(streams, may_overlap)

    def undrafted(self, decoding: list[Sequence]) -> list[Sequence]:
        """Those that could have a draft, and have not been asked for one."""
        placed = ((it, self._place(it)) for it in decoding if it.reply.tokens_left > 1)
        return [sequence for sequence, at in placed if at and at.draft is None]

    async def propose(self, undrafted: list[Sequence], plan: DraftPlan) -> None:
        """Gets drafts for some, all or none of the sequences, and passes on the releases."""
        batches: dict[DrafterLink, dict[Sequence, ProposeEntry]] = {
            link: {} for link in self._links if link.info and link.has_releases
        }
        budget = CallBudget(self._chunk_tokens, _USUAL_UPDATE)
        for sequence in undrafted:
            placement = self._placements[sequence]
            placement.draft, cached = Draft(), placement.num_cached_tokens
            unseen = len(sequence.tokens) - cached
            if count := budget.grant(cached, unseen, sequence.setup_size):
                wanted = min(plan.length, sequence.reply.tokens_left - 1) if count == unseen else 0
                entry = ProposeEntry(sequence.update(cached, count), wanted, plan.min_confidence)
                batches.setdefault(placement.link, {})[sequence] = entry
        await asyncio.gather(*(self._call(*batch) for batch in batches.items()))

    def draft_of(self, sequence: Sequence) -> Draft:
        placement = self._placements.get(sequence)
        return (placement and placement.draft) or Draft()

    def note_verdict(self, sequence: Sequence, verdict: Verdict) -> None:
        if (placement := self._placements.get(sequence)) and placement.draft:
            drafted, placement.draft = placement.draft.tokens, None
            # The verdict's last token judges a guess too, though the guess may have had no row.
            agreed = sum(takewhile(bool, map(operator.eq, drafted, verdict.tokens)))
            self.planner.observe_verdict(min(len(drafted), len(verdict.tokens)), agreed)
            placement.num_cached_tokens += min(agreed, verdict.num_accepted, len(drafted[:-1]))

    def release(self, sequence: Sequence) -> None:
        if placement := self._placements.pop(sequence, None):
            placement.link.release(sequence.id)

    def _place(self, sequence: Sequence) -> _Placement | None:
        """The sequence's drafter, if there is one that can draft for it now."""
        placement = self._placements.get(sequence)
        if placement is None or placement.link.info is None:
            if not (live := [link for link in self._links if link.info]):
                return None
            self.release(sequence)
            load = Counter(other.link for other in self._placements.values())
            placement = self._placements[sequence] = _Placement(min(live, key=lambda k: load[k]))
        info = placement.link.info
        fits = info is not None and len(sequence.tokens) <= info.context_length
        if not fits and not placement.given_up:
            self._give_up(sequence, placement)
        return None if placement.given_up else placement

    def _give_up(self, sequence: Sequence, placement: _Placement) -> None:
        placement.given_up = True
        placement.link.release(sequence.id)

    async def _call(self, link: DrafterLink, batch: dict[Sequence, ProposeEntry]) -> None:
        start = time.perf_counter()
        try:
            outcomes = await link.propose(list(batch.values()), self._settings.timeout_seconds)
        except WorkerError as error:
            logger.warning("carrying on without %s: %s", link.name, error)
            return
        lengths = []
        for (sequence, entry), outcome in zip(batch.items(), outcomes, strict=False):
            placement = self._placements[sequence]
            if isinstance(outcome, Draft):
                placement.draft = outcome.cut(entry.num_draft_tokens)
                placement.num_cached_tokens += len(entry.update.tokens)
                lengths.append(max(len(placement.draft.tokens), 1))
            elif outcome.reason in (RefusalReason.UNKNOWN_SEQUENCE, RefusalReason.PREFIX_HELD):
                placement.num_cached_tokens = outcome.num_held_tokens
            elif outcome.reason in (RefusalReason.FAILED, RefusalReason.GRAMMAR):
                self._give_up(sequence, placement)
        if lengths and all(len(entry.update.tokens) <= _USUAL_UPDATE for entry in batch.values()):
            steps, seconds = max(lengths), time.perf_counter() - start
            self.planner.observe_draft_step(seconds / steps, round(sum(lengths) / steps))
