"""One verifier's rounds: schedule, draft, verify, commit."""

import asyncio
import contextlib
import logging
import time

import grpc

from gateway.config import GatewayConfig
from gateway.drafting import Drafting
from gateway.links import HEARTBEAT_SECONDS, DrafterLink, VerifierLink, WorkerError
from gateway.observing.metrics import Metrics
from gateway.planning import DraftPlan
from gateway.ratio_drafting import RatioDrafting
from gateway.scheduler import Scheduler, Work
from gateway.sequence import RETRY_SECONDS, Sequence
from seedspec.errors import RequestError
from seedspec.protocol import Draft, Refusal, RefusalReason, Verdict, VerifyEntry
from seedspec.sampling import Acceptance

logger = logging.getLogger(__name__)

_FIRST_SHUN_SECONDS, _LONGEST_SHUN_SECONDS = 1.0, 300.0
_MOST_LOST_ROUNDS = 5


class Lane:
    """What is running changes only between calls to workers."""

    def __init__(
        self,
        verifier: VerifierLink,
        drafters: list[DrafterLink],
        config: GatewayConfig,
        metrics: Metrics,
    ) -> None:
        self.verifier = verifier
        is_ratio = config.draft.acceptance is Acceptance.ratio
        self.drafting = (RatioDrafting if is_ratio else Drafting)(drafters, config)
        self.scheduler = Scheduler(config.batch, self._release, self.drafting.lookahead)
        self.scheduler.on_preempt = self._note_preemption
        self.num_overlapped_rounds = 0
        self.shunned_until = 0.0  # till then it gets no sequence that another lane can take
        self._shun_seconds = _FIRST_SHUN_SECONDS
        self._metrics = metrics
        self._round_seconds = config.workers.round_seconds
        self._num_others = 0
        self._arrived = asyncio.Event()

    @property
    def load(self) -> int:
        """Its sequences, and those that other gateways have on its verifier."""
        return len(self.scheduler) + self._num_others

    def submit(self, sequence: Sequence) -> None:
        sequence.watch.enter("queue")
        self.scheduler.add(sequence)
        self._arrived.set()

    async def run_round(self) -> None:
        """Raises WorkerError if the verifier is lost. No sequence is then half-way through."""
        info = self.verifier.info
        assert info is not None
        self.scheduler.observe(info.page_size, self.verifier.free_pages)
        self._arrived.clear()
        self.scheduler.remove_if(lambda sequence: sequence.ended)
        batch = self.scheduler.schedule()
        for work in batch:
            is_decoding = work.samples and work.num_tokens == 1 and work.sequence.reply.num_tokens
            work.sequence.watch.enter("decode" if is_decoding else "prefill")
        picking = (work.sequence for work in batch if work.samples and not work.sequence.is_replay)
        decoding = [sequence for sequence in picking if sequence.reply.num_tokens]
        plan = self.drafting.plan(len(decoding), info.seat)
        undrafted = self.drafting.undrafted(decoding) if plan.length else []
        if plan.overlapped and undrafted:
            waiting = set(undrafted)
            ready = [work for work in batch if work.sequence not in waiting]
            await self._overlap(ready, undrafted[: (len(decoding) + 1) // 2], plan)
        else:
            await self.drafting.propose(undrafted, plan)
            await self._verify(batch, plan)
        self.drafting.end_round(self.scheduler)
        self._num_others = max(self.verifier.num_sequences - len(self.scheduler.running), 0)
        if not batch:
            await self._rest()

    async def _overlap(
        self, ready: list[Work[Sequence]], ahead: list[Sequence], plan: DraftPlan
    ) -> None:
        """Drafts for some sequences while others are verified. The next round swaps them."""
        self.num_overlapped_rounds += 1
        proposing = asyncio.create_task(self.drafting.propose(ahead, plan))
        try:
            await self._verify(ready, plan)
        except asyncio.CancelledError:
            proposing.cancel()
            raise
        finally:
            await proposing

    async def _verify(self, batch: list[Work[Sequence]], plan: DraftPlan) -> None:
        batch = [w for w in batch if not (w.samples and self.drafting.awaits_draft(w.sequence))]
        drafts = self.drafting.planner.prune(
            [self.drafting.draft_of(work.sequence) if work.samples else Draft() for work in batch],
            sum(work.num_tokens + work.num_recorded for work in batch),
            plan,
        )
        entries = list(map(self._entry, batch, drafts))
        start = time.perf_counter()
        try:
            outcomes = await self.verifier.verify(entries, self._round_seconds)
        except WorkerError as error:
            self._blame([work.sequence for work in batch], error)
            raise
        ran = (
            e for e, result in zip(entries, outcomes, strict=True) if isinstance(result, Verdict)
        )
        if rows := sum(entry.num_rows for entry in ran):
            self.drafting.planner.observe_verify(time.perf_counter() - start, rows)
            self._shun_seconds = _FIRST_SHUN_SECONDS
            self._metrics.batch_size.observe(len(entries))

        # Youngest first, so that preempted sequences keep their order in the queue.
        for work, entry, outcome in reversed(list(zip(batch, entries, outcomes, strict=True))):
            if isinstance(outcome, Refusal):
                self._handle_refusal(work.sequence, outcome)
            else:
                self._commit(work, entry, outcome)

    def _blame(self, batch: list[Sequence], error: WorkerError) -> None:
        """A verifier that fails every batch is always the least loaded, and a request that ends
        every verifier would be taken to them all.
        """
        if not error.retryable:
            self.shunned_until = time.monotonic() + self._shun_seconds
            self._shun_seconds = min(2 * self._shun_seconds, _LONGEST_SHUN_SECONDS)
        for sequence in batch:
            sequence.num_lost_rounds += 1
            if not error.retryable:
                self._fail(sequence, str(error))
            elif sequence.num_lost_rounds >= _MOST_LOST_ROUNDS:
                cause = f"a verifier was lost {_MOST_LOST_ROUNDS} times on the way to one token"
                sequence.fail(RequestError(grpc.StatusCode.UNAVAILABLE, cause))

    def _entry(self, work: Work[Sequence], draft: Draft) -> VerifyEntry:
        sequence, start = work.sequence, work.sequence.num_cached_tokens
        if sequence.is_replay:
            draft = Draft(sequence.recorded(work.num_recorded))
        return VerifyEntry(
            sequence.update(start, work.num_tokens),
            draft.tokens[: max(sequence.reply.tokens_left - 1, 0)],  # nothing follows the last
            prefill_only=not work.samples,
            scored_tokens=sequence.reply.unscored(start, start + work.num_tokens),
            leaves=draft.leaves,
            proposals=draft.proposals,
            wants_hidden_state=work.samples and self.drafting.wants_hidden_state,
        )

    def _commit(self, work: Work[Sequence], entry: VerifyEntry, verdict: Verdict) -> None:
        sequence = work.sequence
        if sequence.reply.cached_tokens is None:
            sequence.reply.cached_tokens = sequence.num_cached_tokens
        sequence.num_cached_tokens += work.num_tokens + verdict.num_accepted
        sequence.reply.note_scores(verdict)
        if work.samples and not sequence.ended:
            sequence.commit(verdict, entry.draft)
            if not sequence.is_replay:
                self._metrics.note_draft(len(entry.draft), verdict.num_accepted)
                self.drafting.note_verdict(sequence, verdict)

    def _handle_refusal(self, sequence: Sequence, refusal: Refusal) -> None:
        match refusal.reason:
            case RefusalReason.UNKNOWN_SEQUENCE | RefusalReason.PREFIX_HELD:
                sequence.num_cached_tokens = refusal.num_held_tokens
            case RefusalReason.NO_ROOM:
                self.scheduler.preempt(sequence)
            case RefusalReason.NOT_READY:
                sequence.park()
            case RefusalReason.GRAMMAR:
                sequence.fail_by_grammar(refusal.message)
            case RefusalReason.FAILED:
                self._fail(sequence, refusal.message)

    def _fail(self, sequence: Sequence, cause: str) -> None:
        fields = sequence.watch.log_fields
        logger.error(
            "%s failed a sequence: %s", self.verifier.name, cause, extra={"fields": fields}
        )
        sequence.fail(RequestError(grpc.StatusCode.INTERNAL, f"the verifier failed: {cause}"))

    def _note_preemption(self, sequence: Sequence) -> None:
        self._metrics.preemptions.inc()
        sequence.watch.note("preempted")
        sequence.watch.enter("queue")

    def _release(self, sequence: Sequence) -> None:
        self.verifier.release(sequence.id)
        self.drafting.release(sequence)

    async def _rest(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(RETRY_SECONDS if self.scheduler else HEARTBEAT_SECONDS):
                await self._arrived.wait()
