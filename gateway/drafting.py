"""Gets drafts for a round. Under the coupled rule, nothing here can change a reply or fail one."""

import asyncio
import operator
import time
from collections import Counter
from dataclasses import dataclass
from itertools import takewhile

from gateway.budget import CallBudget
from gateway.config import GatewayConfig
from gateway.links import DrafterLink, WorkerError
from gateway.planning import DraftPlan, Planner
from gateway.scheduler import Scheduler
from gateway.sequence import Sequence
from seedspec.protocol import Draft, ProposeEntry, Refusal, RefusalReason, SequenceUpdate, Verdict
from seedspec.seat import Seat

# A drafter is several times smaller than its target, so it prefills in larger chunks.
_CHUNK_RATIO = 8
_USUAL_UPDATE = 2  # the most tokens that a round leaves a drafter behind: its last, and the bonus
_WRONG_RULE = Refusal(RefusalReason.FAILED, "its draft is for the other acceptance rule")


@dataclass
class Placement:
    link: DrafterLink
    num_cached_tokens: int = 0  # how many committed tokens the drafter is believed to hold
    draft: Draft | None = None  # from when it is asked for until its verdict
    is_whole: bool = False  # the drafter had caught up, and the draft is its answer
    given_up: bool = False

    @property
    def needs_hidden_state(self) -> bool:
        return self.link.info is not None and self.link.info.wants_hidden_state


class Drafting:
    """A drafter first hears of a sequence after its first token, so that token never waits for
    the drafter's prefill.
    """

    def __init__(self, links: list[DrafterLink], config: GatewayConfig) -> None:
        self._links = links
        self._settings = config.draft
        self._timeout = config.propose_timeout_seconds
        self._chunk_tokens = self._largest_chunk = _CHUNK_RATIO * config.batch.prefill_chunk_tokens
        self.planner = Planner(config.draft.fixed_length)
        self._placements: dict[Sequence, Placement] = {}

    @property
    def wants_hidden_state(self) -> bool:
        return any(link.info.wants_hidden_state for link in self._links if link.info)

    def plan(self, streams: int, verifier: Seat) -> DraftPlan:
        drafters = [link.info for link in self._links if link.info]
        if not drafters:
            return DraftPlan(self._settings.fixed_length or 0)
        are_apart = all(verifier.is_apart_from(drafter.seat) for drafter in drafters)
        limits = [drafter.max_draft_tokens for drafter in drafters]
        most = max(limits) if all(limits) else 0
        return self.planner.plan(streams, self._settings.overlap and are_apart, most)

    def lookahead(self, sequence: Sequence) -> int:
        """The rows of a draft that the sequence can't do without."""
        return 0

    def awaits_draft(self, sequence: Sequence) -> bool:
        """Whether it may not pick its next token yet."""
        return False

    def end_round(self, scheduler: Scheduler[Sequence]) -> None:
        """Lets what the drafters did bear on what runs next."""

    def undrafted(self, decoding: list[Sequence]) -> list[Sequence]:
        """Those that could have a draft, and have not been asked for one."""
        placed = ((it, self._place(it)) for it in decoding if it.reply.tokens_left > 1)
        return [
            sequence
            for sequence, at in placed
            if at and at.draft is None and (sequence.hidden_state or not at.needs_hidden_state)
        ]

    async def propose(self, undrafted: list[Sequence], plan: DraftPlan) -> None:
        """Gets drafts for some, all or none of the sequences."""
        batches: dict[DrafterLink, dict[Sequence, ProposeEntry]] = {}
        budget = CallBudget(self._chunk_tokens, _USUAL_UPDATE)
        for sequence in undrafted:
            placement = self._placements[sequence]
            if placement.link.info is None:  # lost or closed since the round began
                continue
            placement.draft, cached = Draft(), placement.num_cached_tokens
            unseen = len(sequence.tokens) - cached
            if count := budget.grant(cached, unseen, sequence.setup_size):
                entry = ProposeEntry(sequence.update(cached, count), 0)
                if count == unseen:
                    entry = self._ask(sequence, entry.update, plan)
                batches.setdefault(placement.link, {})[sequence] = entry
        await asyncio.gather(*(self._call(*batch) for batch in batches.items()))

    def draft_of(self, sequence: Sequence) -> Draft:
        placement = self._placements.get(sequence)
        return (placement and placement.draft) or Draft()

    def note_verdict(self, sequence: Sequence, verdict: Verdict) -> None:
        if (placement := self._placements.get(sequence)) and placement.draft:
            drafted, placement.draft, placement.is_whole = placement.draft.tokens, None, False
            # The verdict's last token judges a guess too, though the guess may have had no row.
            agreed = sum(takewhile(bool, map(operator.eq, drafted, verdict.tokens)))
            self.planner.observe_verdict(min(len(drafted), len(verdict.tokens)), agreed)
            placement.num_cached_tokens += min(agreed, verdict.num_accepted, len(drafted[:-1]))

    def release(self, sequence: Sequence) -> None:
        if placement := self._placements.pop(sequence, None):
            placement.link.release(sequence.id)

    def _ask(self, sequence: Sequence, update: SequenceUpdate, plan: DraftPlan) -> ProposeEntry:
        wanted = min(plan.length, sequence.reply.tokens_left - 1)
        return ProposeEntry(update, wanted, plan.min_confidence, hidden_state=sequence.hidden_state)

    def _place(self, sequence: Sequence) -> Placement | None:
        """The sequence's drafter, if there is one that can draft for it now."""
        placement = self._placements.get(sequence)
        if placement is None or not placement.link.is_open:
            if open_links := [link for link in self._links if link.is_open]:
                self.release(sequence)
                load = Counter(other.link for other in self._placements.values())
                placement = Placement(min(open_links, key=lambda link: load[link]))
                self._placements[sequence] = placement
            elif placement is None or placement.link.info is None:  # a draining one waits for it
                return None
        info = placement.link.info
        fits = info is not None and len(sequence.tokens) <= info.context_length
        if not fits and not placement.given_up:
            self._give_up(sequence, placement)
        return None if placement.given_up else placement

    def _give_up(self, sequence: Sequence, placement: Placement) -> None:
        placement.given_up = True
        placement.link.release(sequence.id)

    async def _call(self, link: DrafterLink, batch: dict[Sequence, ProposeEntry]) -> None:
        start, sent = time.perf_counter(), sum(len(entry.update.tokens) for entry in batch.values())
        try:
            outcomes = await link.propose(list(batch.values()), self._timeout)
        except WorkerError as error:
            if error.timed_out:  # the same chunk would time out again
                self._chunk_tokens = max(self._chunk_tokens // 4, 1)
            for sequence in () if error.retryable else batch:
                self._handle_refusal(sequence, Refusal(RefusalReason.FAILED, str(error)))
            return
        seconds, lengths = time.perf_counter() - start, []
        if sent >= self._chunk_tokens and seconds < self._timeout / 4:
            self._chunk_tokens = min(2 * self._chunk_tokens, self._largest_chunk)
        for (sequence, entry), outcome in zip(batch.items(), outcomes, strict=False):
            placement = self._placements[sequence]
            if isinstance(outcome, Draft) and not _has_right_proposals(outcome, entry):
                self._handle_refusal(sequence, _WRONG_RULE)
            elif isinstance(outcome, Draft):
                placement.draft = outcome.cut(entry.num_draft_tokens)
                placement.is_whole = entry.num_draft_tokens > 0
                placement.num_cached_tokens += len(entry.update.tokens)
                lengths.append(max(len(placement.draft.tokens), 1))
            elif outcome.reason in (RefusalReason.UNKNOWN_SEQUENCE, RefusalReason.PREFIX_HELD):
                placement.num_cached_tokens = outcome.num_held_tokens
            else:
                self._handle_refusal(sequence, outcome)
        if lengths and all(len(entry.update.tokens) <= _USUAL_UPDATE for entry in batch.values()):
            steps = max(lengths)
            self.planner.observe_draft_step(seconds / steps, round(sum(lengths) / steps))

    def _handle_refusal(self, sequence: Sequence, refusal: Refusal) -> None:
        if refusal.reason in (RefusalReason.FAILED, RefusalReason.GRAMMAR):
            self._give_up(sequence, self._placements[sequence])


def _has_right_proposals(draft: Draft, entry: ProposeEntry) -> bool:
    """They choose the verifier's rule, which is not for a drafter to do."""
    return len(draft.proposals) == (len(draft.tokens) if entry.with_proposals else 0)
