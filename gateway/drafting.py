"""Gets drafts for a round. Nothing here can change a reply, or fail one."""

import asyncio
import logging
import time
from collections import Counter
from dataclasses import dataclass

from gateway.config import DraftSettings
from gateway.links import DrafterLink, WorkerError
from gateway.planning import DraftPlan, Planner
from gateway.scheduler import SetupBudget
from gateway.sequence import Sequence
from seedspec.protocol import ProposeEntry, Refusal, RefusalReason

logger = logging.getLogger(__name__)

# A drafter is several times smaller than its target, so it prefills in larger chunks.
_CHUNK_RATIO = 8
_USUAL_UPDATE = 2  # the most tokens that a round leaves a drafter behind: its last, and the bonus


@dataclass
class _Placement:
    link: DrafterLink
    num_cached_tokens: int = 0  # how many committed tokens the drafter is believed to hold
    num_cached_drafts: int = 0  # and how many of its last draft after those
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
        self.planner = Planner()
        self._placements: dict[Sequence, _Placement] = {}

    async def propose(self, decoding: list[Sequence]) -> dict[Sequence, list[int]]:
        """Drafts for some, all or none of the sequences."""
        batches: dict[DrafterLink, dict[Sequence, ProposeEntry]] = {
            link: {} for link in self._links if link.info and link.has_releases
        }
        fixed = self._settings.num_draft_tokens
        plan = self.planner.plan(len(decoding)) if fixed is None else DraftPlan(fixed)
        budget, setups = self._chunk_tokens, SetupBudget()
        for sequence in decoding:
            wanted = min(plan.length, sequence.reply.tokens_left - 1)
            if wanted < 1 or not (placement := self._place(sequence)):
                continue
            if not setups.admits(placement.num_cached_tokens, sequence.setup_size):
                continue
            count = unseen = len(sequence.tokens) - placement.num_cached_tokens
            if unseen > _USUAL_UPDATE:  # it has catching up to do
                count = min(unseen, budget)
                budget -= count
            if count:
                update = sequence.update(placement.num_cached_tokens, count)
                entry = ProposeEntry(update, wanted if count == unseen else 0, plan.min_confidence)
                batches.setdefault(placement.link, {})[sequence] = entry
        replies = await asyncio.gather(*(self._call(*batch) for batch in batches.items()))
        return {sequence: draft for drafts in replies for sequence, draft in drafts.items()}

    def note_accepted(self, sequence: Sequence, num_drafted: int, num_accepted: int) -> None:
        self.planner.observe_verdict(num_drafted, num_accepted)
        if placement := self._placements.get(sequence):
            placement.num_cached_tokens += min(num_accepted, placement.num_cached_drafts)
            placement.num_cached_drafts = 0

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

    async def _call(
        self, link: DrafterLink, batch: dict[Sequence, ProposeEntry]
    ) -> dict[Sequence, list[int]]:
        start = time.perf_counter()
        try:
            outcomes = await link.propose(list(batch.values()), self._settings.timeout_seconds)
        except WorkerError as error:
            logger.warning("carrying on without %s: %s", link.name, error)
            return {}
        drafts = {}
        for (sequence, entry), outcome in zip(batch.items(), outcomes, strict=False):
            placement = self._placements[sequence]
            if not isinstance(outcome, Refusal):
                drafts[sequence] = outcome[: entry.num_draft_tokens]
                placement.num_cached_tokens += len(entry.update.tokens)
                placement.num_cached_drafts = max(len(drafts[sequence]) - 1, 0)
            elif outcome.reason in (RefusalReason.UNKNOWN_SEQUENCE, RefusalReason.PREFIX_HELD):
                placement.num_cached_tokens = outcome.num_held_tokens
            elif outcome.reason in (RefusalReason.FAILED, RefusalReason.GRAMMAR):
                self._give_up(sequence, placement)
        if drafts and all(len(entry.update.tokens) <= _USUAL_UPDATE for entry in batch.values()):
            lengths = [max(len(draft), 1) for draft in drafts.values()]
            steps, seconds = max(lengths), time.perf_counter() - start
            self.planner.observe_draft_step(seconds / steps, round(sum(lengths) / steps))
        return drafts
