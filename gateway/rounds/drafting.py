"""Gets drafts for a round. Under the coupled rule, nothing here can change a reply or fail one."""

import asyncio
import operator
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import TypeAlias

from gateway.config import GatewayConfig
from gateway.fleet.links import DrafterLink, WorkerError
from gateway.rounds.budget import CallBudget, ChunkBackoff
from gateway.rounds.planning import DraftPlan, Planner, Sparsity
from gateway.rounds.scheduler import Scheduler, Work
from gateway.rounds.sequence import Sequence
from seedspec.workers.messages import (
    Draft,
    ProposeEntry,
    Refusal,
    RefusalReason,
    SequenceUpdate,
    Verdict,
)
from seedspec.workers.processors import Processors

# A drafter is several times smaller than its target, so it prefills in larger chunks.
_CHUNK_RATIO = 8
_USUAL_UPDATE = 2  # the most tokens that a round leaves a drafter behind: its last, and the bonus
NO_DRAFT = Draft()

_Batches: TypeAlias = dict[DrafterLink, dict[Sequence, ProposeEntry]]


@dataclass(slots=True)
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
    """Places one lane's sequences on drafters, and gets their drafts.

    A reply's first token never waits for the drafter's prefill.

    A drafter with processors of its own reads the prompt while the verifier does. One that shares
    them reads it after the first token, and only if the rest of the reply can repay that.
    """

    def __init__(self, links: list[DrafterLink], config: GatewayConfig) -> None:
        self._links = links
        self._settings = config.draft
        self._timeout = config.propose_timeout_seconds
        self._limits = config.batch
        self._backoff = ChunkBackoff()
        self.planner = Planner(config.draft.fixed_length)
        self._placements: dict[Sequence, Placement] = {}

    @property
    def wants_hidden_state(self) -> bool:
        return any(link.info.wants_hidden_state for link in self._links if link.info)

    def plan(self, streams: int, verifier: Processors) -> DraftPlan:
        drafters = [link.info for link in self._links if link.info]
        if not drafters:
            return DraftPlan(self._settings.fixed_length or 0)
        limits = [drafter.max_draft_tokens for drafter in drafters]
        most = max(limits) if all(limits) else 0
        return self.planner.plan(streams, self._may_overlap(verifier), most)

    def verifiable(self, batch: list[Work[Sequence]]) -> list[Work[Sequence]]:
        """Returns the batch, less those that may not pick their next token yet."""
        return batch

    def end_round(self, scheduler: Scheduler[Sequence]) -> None:
        """Lets what the drafters did bear on what runs next."""

    def undrafted(self, decoding: list[Sequence], plan: DraftPlan) -> list[Sequence]:
        """Returns those that could gain from a draft, and have not been asked for one."""
        placed = ((it, self._place(it)) for it in decoding if it.tokens_left > 1)
        waiting = [
            (sequence, at)
            for sequence, at in placed
            if at and at.draft is None and (sequence.hidden_state or not at.needs_hidden_state)
        ]
        worthwhile = [sequence for sequence, at in waiting if _repays_prefill(sequence, at, plan)]
        if len(worthwhile) < len(waiting):
            self.planner.observe_skipped_prefill()
        return worthwhile

    async def propose(self, undrafted: list[Sequence], plan: DraftPlan) -> None:
        """Gets drafts for some, all or none of the sequences."""
        batches: _Batches = {}
        budget = CallBudget(self._chunk_tokens, _USUAL_UPDATE)
        for sequence in sorted(undrafted, key=self._num_unseen):  # a short prompt passes a long one
            placement = self._placements[sequence]
            if placement.link.info is None:  # lost or closed since the round began
                continue
            placement.draft, cached = NO_DRAFT, placement.num_cached_tokens
            unseen = len(sequence.tokens) - cached
            if count := budget.grant(cached, unseen, sequence.setup_size):
                update = sequence.update(cached, count, sequence.draft_setup)
                entry = self._ask(sequence, update, plan) if count == unseen else None
                batches.setdefault(placement.link, {})[sequence] = entry or ProposeEntry(update, 0)
        await self._call_all(batches)

    def prefill_beside(
        self, batch: list[Work[Sequence]], verifier: Processors
    ) -> Callable[[], Awaitable[None]] | None:
        """Returns what the drafters can read of the batch's prompts while it is verified, if
        anything.
        """
        prompts = [it.sequence for it in batch if not it.sequence.num_generated]
        if not (prompts and self._may_overlap(verifier)):
            return None
        affordable = self.planner.prefill_during(sum(work.num_tokens for work in batch))
        batches: _Batches = {}
        budget = CallBudget(min(affordable, self._chunk_tokens), decoding_tokens=0)
        for sequence in prompts:
            is_wanted = affordable and sequence.tokens_left > 2 and not sequence.is_replay
            if not (placement := self._place(sequence) if is_wanted else None):
                continue
            cached = placement.num_cached_tokens
            if count := budget.grant(cached, len(sequence.tokens) - cached, sequence.setup_size):
                entry = ProposeEntry(sequence.update(cached, count, sequence.draft_setup), 0)
                batches.setdefault(placement.link, {})[sequence] = entry
        return partial(self._call_all, batches) if batches else None

    def drafts_of(self, batch: list[Work[Sequence]]) -> list[Draft]:
        placements = map(self._placements.get, [it.sequence for it in batch])
        return [
            (at and work.samples and at.draft) or NO_DRAFT
            for work, at in zip(batch, placements, strict=True)
        ]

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
        wanted = min(plan.length, sequence.tokens_left - 1)
        return ProposeEntry(update, wanted, plan.min_confidence, hidden_state=sequence.hidden_state)

    def _num_unseen(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - self._placements[sequence].num_cached_tokens

    @property
    def _chunk_tokens(self) -> int:
        on_gpu = all(link.info.processors.gpu for link in self._links if link.info)
        return self._backoff.cut(_CHUNK_RATIO * self._limits.chunk_tokens(on_gpu))

    def _may_overlap(self, verifier: Processors) -> bool:
        processors = (link.info.processors for link in self._links if link.info)
        return self._settings.overlap and all(map(verifier.is_apart_from, processors))

    def _place(self, sequence: Sequence) -> Placement | None:
        """Returns the sequence's drafter, if there is one that can draft for it now."""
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

    async def _call_all(self, batches: _Batches) -> None:
        calls = [self._call(*batch) for batch in batches.items()]
        if calls:  # a task for the only call would let the last round's text go before it
            await (calls[0] if len(calls) == 1 else asyncio.gather(*calls))

    async def _call(self, link: DrafterLink, batch: dict[Sequence, ProposeEntry]) -> None:
        start, sent = time.perf_counter(), sum(len(entry.update.tokens) for entry in batch.values())
        try:
            outcomes = await link.propose(list(batch.values()), self._timeout)
        except WorkerError as error:
            if error.timed_out and self._chunk_tokens > 1:  # the same would time out again
                self._backoff.note_timeout()
            for sequence in batch.keys() & self._placements.keys() if error.would_recur else ():
                self._handle_refusal(sequence, Refusal(RefusalReason.FAILED, str(error)))
            return
        seconds, lengths, read = time.perf_counter() - start, [], 0
        if sent >= self._chunk_tokens and seconds < self._timeout / 4:
            self._backoff.note_quick_call()
        for (sequence, entry), outcome in zip(batch.items(), outcomes, strict=True):
            if (placement := self._placements.get(sequence)) is None:  # preempted meanwhile
                continue
            if isinstance(outcome, Draft):
                if wanted := entry.num_draft_tokens:
                    placement.draft, placement.is_whole = outcome.cut(wanted), True
                read += len(entry.update.tokens)
                placement.num_cached_tokens += len(entry.update.tokens)
                lengths.append(max(min(len(outcome.tokens), wanted), 1))
            elif outcome.reason in (RefusalReason.UNKNOWN_SEQUENCE, RefusalReason.PREFIX_HELD):
                placement.num_cached_tokens = outcome.num_held_tokens
            else:
                self._handle_refusal(sequence, outcome)
        if lengths and all(len(entry.update.tokens) <= _USUAL_UPDATE for entry in batch.values()):
            steps = max(lengths)
            rows = round(sum(lengths) / steps)
            self.planner.observe_draft_step(seconds / steps, rows, Sparsity.of(link.info))
        elif lengths:
            self.planner.observe_draft_prefill(seconds, read, max(lengths) - 1, len(lengths))

    def _handle_refusal(self, sequence: Sequence, refusal: Refusal) -> None:
        if refusal.reason in (RefusalReason.FAILED, RefusalReason.GRAMMAR):
            self._give_up(sequence, self._placements[sequence])


def _repays_prefill(sequence: Sequence, placement: Placement, plan: DraftPlan) -> bool:
    """Returns whether drafts for the rest of the reply would save more than the drafter's prefill
    costs.

    A prefix that the verifier had cached costs nothing: the drafter too reads it only once.
    """
    known = max(placement.num_cached_tokens, sequence.reply.cached_tokens or 0)
    return (
        len(sequence.tokens) - known <= _USUAL_UPDATE + plan.catch_up_ratio * sequence.tokens_left
    )
