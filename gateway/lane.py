"""One verifier's loop of rounds: schedule, draft, verify, commit."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

import grpc

from gateway.config import GatewayConfig
from gateway.drafting import Drafting
from gateway.links import DrafterLink, VerifierLink, WorkerError
from gateway.planning import DraftPlan
from gateway.ratio_drafting import RatioDrafting
from gateway.scheduler import Scheduler, Work
from gateway.sequence import RETRY_SECONDS, Sequence
from seedspec.errors import RequestError
from seedspec.protocol import Draft, Refusal, RefusalReason, Verdict, VerifyEntry, WorkerInfo
from seedspec.sampling import Acceptance
from seedspec.seat import Seat

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 1.0  # an idle lane sends empty rounds, so that health tells the truth
_RECONNECT_SECONDS = 0.1


class Lane:
    """Only `run` changes what is scheduled, and only between calls to workers."""

    def __init__(
        self, verifier: VerifierLink, drafters: list[DrafterLink], config: GatewayConfig
    ) -> None:
        self.verifier = verifier
        is_ratio = config.draft.acceptance is Acceptance.ratio
        self.drafting = (RatioDrafting if is_ratio else Drafting)(drafters, config)
        self.scheduler = Scheduler(config.batch, self._release, self.drafting.lookahead)
        self.num_overlapped_rounds = 0
        self._wait_seconds = config.verifier_wait_seconds
        self._arrived = asyncio.Event()

    def submit(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)
        self._arrived.set()

    def abandon(self, cause: str) -> None:
        for sequence in (*self.scheduler.running, *self.scheduler.waiting):
            sequence.fail(RequestError(grpc.StatusCode.UNAVAILABLE, cause))

    async def run(self, on_link_change: Callable[[], Awaitable[None]]) -> None:
        while True:
            info = self.verifier.info or await self._reconnect()
            await on_link_change()
            try:
                while True:
                    self.scheduler.observe(info.page_size, self.verifier.free_pages)
                    await self._round(info.seat)
            except WorkerError as error:
                logger.warning("lost %s: %s", self.verifier.name, error)
            await on_link_change()

    async def _round(self, seat: Seat) -> None:
        self._arrived.clear()
        self.scheduler.remove_if(lambda sequence: sequence.ended)
        batch = self.scheduler.schedule()
        decoding = [w.sequence for w in batch if w.samples and w.sequence.reply.num_tokens]
        plan = self.drafting.plan(len(decoding), seat)
        undrafted = self.drafting.undrafted(decoding) if plan.length else []
        if plan.overlapped and undrafted:
            waiting = set(undrafted)
            ready = [work for work in batch if work.sequence not in waiting]
            await self._overlap(ready, undrafted[: (len(decoding) + 1) // 2], plan)
        else:
            await self.drafting.propose(undrafted, plan)
            await self._verify(batch, plan)
        self.drafting.end_round(self.scheduler)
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
            sum(work.num_tokens for work in batch),
            plan,
        )
        entries = list(map(self._entry, batch, drafts))
        start = time.perf_counter()
        try:
            outcomes = await self.verifier.verify(entries)
        except WorkerError as error:
            if not error.retryable:
                for work in batch:
                    self._fail(work.sequence, str(error))
            raise
        ran = (
            e for e, result in zip(entries, outcomes, strict=True) if isinstance(result, Verdict)
        )
        if rows := sum(entry.num_rows for entry in ran):
            self.drafting.planner.observe_verify(time.perf_counter() - start, rows)

        # Youngest first, so that preempted sequences keep their order in the queue.
        for work, entry, outcome in reversed(list(zip(batch, entries, outcomes, strict=True))):
            if isinstance(outcome, Refusal):
                self._handle_refusal(work.sequence, outcome)
            else:
                self._commit(work, outcome, len(entry.draft))

    def _entry(self, work: Work[Sequence], draft: Draft) -> VerifyEntry:
        sequence, start = work.sequence, work.sequence.num_cached_tokens
        return VerifyEntry(
            sequence.update(start, work.num_tokens),
            draft.tokens[: max(sequence.reply.tokens_left - 1, 0)],  # nothing follows the last
            prefill_only=not work.samples,
            scored_tokens=sequence.reply.unscored(start, start + work.num_tokens),
            leaves=draft.leaves,
            proposals=draft.proposals,
            wants_hidden_state=work.samples and self.drafting.wants_hidden_state,
        )

    def _commit(self, work: Work[Sequence], verdict: Verdict, num_drafted: int) -> None:
        sequence = work.sequence
        if sequence.reply.cached_tokens is None:
            sequence.reply.cached_tokens = sequence.num_cached_tokens
        sequence.num_cached_tokens += work.num_tokens + verdict.num_accepted
        sequence.reply.note_scores(verdict)
        if work.samples and not sequence.ended:
            sequence.commit(verdict, num_drafted)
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
        logger.error("%s failed sequence %s: %s", self.verifier.name, sequence.id, cause)
        sequence.fail(RequestError(grpc.StatusCode.INTERNAL, f"the verifier failed: {cause}"))

    def _release(self, sequence: Sequence) -> None:
        self.verifier.release(sequence.id)
        self.drafting.release(sequence)

    async def _rest(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(RETRY_SECONDS if self.scheduler else _HEARTBEAT_SECONDS):
                await self._arrived.wait()

    async def _reconnect(self) -> WorkerInfo:
        """Sequences wait here, and go on where they were: a new verifier is sent them whole."""
        deadline = time.monotonic() + self._wait_seconds
        while not (info := await self.verifier.try_connect()):
            if time.monotonic() >= deadline:
                self.abandon("the verifier is gone")
            self.scheduler.remove_if(lambda sequence: sequence.ended)
            await self.drafting.propose([], DraftPlan(0))  # passes on the releases
            await asyncio.sleep(_RECONNECT_SECONDS)
        return info
