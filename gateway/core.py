"""The gateway without its fronts: admits requests, and hands their replies to the fleet."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar
from weakref import WeakSet

import grpc

from gateway.admission import Admission
from gateway.config import GatewayConfig
from gateway.deadlines import movable_deadline
from gateway.fleet.compatibility import Compatibility, check_features
from gateway.fleet.membership import RECONNECT_SECONDS, Fleet
from gateway.observing.metrics import Metrics
from gateway.observing.requests import RequestWatch
from gateway.policies.catalog import Catalog
from gateway.policies.holds import Hold, Holds
from gateway.policies.keeper import Keeper
from gateway.policies.serving import Serving
from gateway.policies.updates import Updates
from gateway.receipts.audit import read_replay
from gateway.receipts.findings import compare
from gateway.receipts.format import Receipt
from gateway.receipts.issuing import check_size, with_receipts
from gateway.receipts.log import ReceiptLog
from gateway.replies.builder import ReplyBuilder
from gateway.replies.delivery import Delivery
from gateway.replies.outbox import Outbox
from gateway.rounds.lane import Lane
from gateway.rounds.sequence import Sequence
from gateway.text.codec import TextCodec
from gateway.validation.defaults import Defaults
from gateway.validation.grammar_check import GrammarChecker
from gateway.validation.request import DecodedPrompt, ValidRequest
from gateway.validation.sizes import check_json_size
from gateway.validation.threads import ValidationThreads
from gateway.validation.validate import validate
from seedspec.errors import InvalidRequestError, RequestError
from seedspec.model.grammar import GrammarError
from seedspec.parameters import Parameters
from seedspec.transport.api_keys import ApiKeys
from seedspec.types import Audit

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PROBE_SECONDS = 0.5  # between tries of whether receipts can be stored


class Gateway:
    """Serves requests for both fronts.

    A front calls `receive`, and within that `validate` and then `generate`, or else `replay`.
    Within `administering` it may use `updates`.
    """

    def __init__(self, config: GatewayConfig, codec: TextCodec) -> None:
        config.draft.check(has_drafter=bool(config.drafters))
        self.config, admin_key = config, config.access.admin_key
        self.keys = ApiKeys(
            [*config.api_keys, admin_key] if config.api_keys and admin_key else config.api_keys
        )
        self.admission = Admission(config.requests)
        self.metrics = Metrics()
        _describe_flags(Defaults(config.replies, codec.generation_config), codec)
        workers, holds = Compatibility(codec, config.served_name, config.draft), Holds()
        self._fleet = fleet = Fleet(config, workers, holds, self.metrics)
        self._router, self._holds = fleet.router, holds
        self._hold_of: dict[RequestWatch, Hold] = {}
        self._keeper = keeper = Keeper(config, codec, workers, fleet, holds)
        self._serving = Serving(config, keeper, fleet, holds)
        self.updates = Updates(config, keeper, self._serving, fleet, holds, self.metrics)
        self._grammars = GrammarChecker(codec.tokenizer)
        self._receipts = ReceiptLog(config.receipts) if config.receipts else None
        self._threads = ValidationThreads()
        self._turn = asyncio.Lock()  # see Delivery
        self.metrics.watch_workers(lambda: self._fleet.links)
        self.metrics.queue_depth.set_function(
            lambda: len(self._router.stranded) + sum(it.scheduler.num_waiting for it in self.lanes)
        )
        self.metrics.watch_policies(lambda: keeper.record, lambda: holds.is_paused)

    @property
    def lanes(self) -> list[Lane]:
        return self._router.lanes

    @property
    def ready(self) -> bool:
        return not self.why_not_ready

    @property
    def why_not_ready(self) -> str:
        """The cause for which it can't serve now, or nothing."""
        if self.admission.draining:
            return "the gateway is shutting down"
        if not self._fleet.can_serve:
            if self._router.has_open_lane:
                return "no drafter is connected, and --acceptance ratio needs one"
            return "no verifier is connected"
        if role := self._fleet.stalled_role:
            return f"a round has stalled on every {role}"
        return self._serving.why_not_ready or (self._receipts.problem if self._receipts else "")

    @property
    def warnings(self) -> list[str]:
        """The current policies that a verifier is missing, even if others serve them."""
        return self._serving.warnings

    @property
    def is_idle(self) -> bool:
        """Whether it has no request, and its workers have been told so."""
        is_owing = any(link.info and link.has_releases for link in self._fleet.links)
        return self.admission.is_idle and not is_owing and not any(self._router)

    @property
    def catalog(self) -> Catalog:
        """The policies as this gateway last heard of them. It raises RequestError if it has not."""
        return self._serving.catalog

    async def latest_catalog(self) -> Catalog:
        """Returns the policies, after any update that another gateway has finished."""
        await self._keeper.catch_up()
        return self.catalog

    @contextlib.contextmanager
    def administering(self, headers: Mapping[str, str]) -> Iterator[None]:
        """Lasts as long as a call to `updates`. Without an admin key, an ordinary one is needed."""
        if not self.config.access.admin_key:
            self.keys.check(headers)
        self.config.access.check(headers)
        with self.admission.in_progress(needs_room=False):  # a pause fills the queue
            yield

    def drain(self) -> None:
        """Takes no more requests, and lets those that a pause keeps finish."""
        self.admission.draining = True
        self.updates.resume()

    async def off_loop(self, work: Callable[[], T], num_bytes: int) -> T:
        """Runs the parsing or tokenising of a request of so many bytes on another thread."""
        with self.admission.holding(1, 0):
            return await self._threads.run(work, num_bytes)

    @contextlib.contextmanager
    def receive(
        self, request_id: str, operation: str, headers: Mapping[str, str]
    ) -> Iterator[RequestWatch]:
        """Lasts as long as the request. Without a key, one leaves no mark but the refusal."""
        self.keys.check(headers)
        name, record_prompts = self.config.served_name, self.config.record_prompts
        watch = RequestWatch(request_id, headers, name, self.metrics, record_prompts)
        watch.name_operation(operation)
        self._hold_of[watch] = Hold()
        try:
            with self.admission.in_progress():
                yield watch
        except RequestError as error:
            if isinstance(error, InvalidRequestError):
                watch.blame(error.field)
            watch.end(error.code.name)
            raise
        except BaseException as error:
            watch.end("INTERNAL" if isinstance(error, Exception) else "CANCELLED")
            raise
        finally:
            self._holds.release(self._hold_of.pop(watch))
        watch.end("")

    async def validate(
        self,
        watch: RequestWatch,
        decode: Callable[[], tuple[list[DecodedPrompt], Parameters]],
        num_bytes: int,
    ) -> ValidRequest:
        """Decodes and checks a request of so many bytes, and returns it with its prompts tokenised.

        That takes a while, so it runs on another thread, and what `decode` gave is freed there.
        """

        def check(catalog: Catalog) -> ValidRequest:
            prompts, parameters = decode()
            request = validate(prompts, parameters, catalog.named(parameters.get("model")))
            if self._receipts or request.return_receipt:
                check_size(request)
            return replace(request, priority=0) if self.config.ignores_priority else request

        if self._receipts and (problem := self._receipts.problem):
            raise RequestError(grpc.StatusCode.UNAVAILABLE, problem)
        with self.admission.holding(1, 0):
            catalog = await self._serving.bind(self._hold_of[watch])
            return await self._accept(
                watch, await self._threads.run(partial(check, catalog), num_bytes)
            )

    @contextlib.asynccontextmanager
    async def generate(
        self, watch: RequestWatch, request: ValidRequest, is_whole: bool
    ) -> AsyncIterator[Delivery]:
        """Runs all its replies, whole or in pieces. Leaving the context cancels what remains.

        The front sends them within the context, which bounds the time and memory that takes.
        """
        sequences = WeakSet[Sequence]()  # one that has finished is freed
        limits, log = self.config.requests, self._receipts if request.recorded is None else None
        hold = self._hold_of[watch]

        def on_settled() -> None:
            leave_queue()
            self._holds.release(hold)  # a client that reads slowly holds up no update

        with (
            self.admission.generating(request) as leave_queue,
            self.admission.output.share() as share,
        ):
            async with movable_deadline() as deadline:
                if hold.error:
                    raise hold.error
                outbox = Outbox(request, is_whole, limits, share, deadline, on_settled)
                hold.on_abort = outbox.fail
                try:
                    await self._start(watch, request, outbox, sequences)
                    pieces = outbox.pieces()
                    if log or request.return_receipt:
                        pieces = with_receipts(pieces, request, log, share, is_whole)
                    yield Delivery(pieces, outbox, self._turn)
                finally:
                    for sequence in sequences:
                        sequence.cancel()

    async def replay(
        self, watch: RequestWatch, decode: Callable[[], tuple[str, str]], num_bytes: int
    ) -> Audit:
        """Audits a receipt: generates its reply again, with its own tokens as one long draft.

        `decode` gives the receipt and the cache salt.
        """

        def read(catalog: Catalog) -> tuple[Receipt, ValidRequest]:
            text, cache_salt = decode()
            check_json_size([text], "receipt")
            return read_replay(text, cache_salt, catalog)

        with self.admission.holding(1, 0):
            catalog = await self._serving.bind(self._hold_of[watch])
            receipt, request = await self._threads.run(partial(read, catalog), num_bytes)
            request = await self._accept(watch, request)
        async with self.generate(watch, request, is_whole=False) as delivery:
            return await compare(receipt, request, delivery.pieces, request.policy.codec)

    async def connect(self) -> None:
        """Waits until it is ready. Raises StartupError if a worker that answers is a wrong one."""
        await self._fleet.connect()
        await self._serving.connect()

    async def run(self, report_health: Callable[[], Awaitable[None]]) -> None:
        """Runs until it is cancelled. A crash in any part ends the whole."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for part in (self._fleet, self._serving, self.updates):
                    tasks.create_task(part.run())
                tasks.create_task(self._watch_health(report_health))
                if self._receipts:
                    tasks.create_task(_watch_receipts(self._receipts))
        finally:
            _fail(list(self._router), "the gateway is shutting down")

    async def aclose(self) -> None:
        self._grammars.close()
        self._threads.close()
        await self._keeper.aclose()
        await self._fleet.aclose()

    async def _start(
        self, watch: RequestWatch, request: ValidRequest, outbox: Outbox, started: WeakSet[Sequence]
    ) -> None:
        """Hands a sequence for each reply to the router, and adds it to `started`."""
        leader, policy = None, request.policy
        for index in range(request.num_replies):
            reply = ReplyBuilder(request, index, policy.codec, policy.model.fingerprint)
            sequence = Sequence(request, index, reply, outbox, watch.watch_reply())
            if index % request.n:
                sequence.leader = leader
            else:
                leader = sequence
            started.add(sequence)
            self._router.place([sequence])
            await asyncio.sleep(0)  # hashing thousands of prompts must not hold up rounds

    async def _accept(self, watch: RequestWatch, request: ValidRequest) -> ValidRequest:
        """Has a request hold only its own policy from now on, and checks its masks."""
        self._holds.take(self._hold_of[watch], request.policy.digests)
        request = await self._check_masks(request)
        watch.describe(request)
        return request

    async def _check_masks(self, request: ValidRequest) -> ValidRequest:
        """Returns the request with what its grammars cost. Refuses one whose grammars don't
        compile, or that a verifier would not heed.
        """
        check_features(request, [link.info for link in self._fleet.verifiers if link.info])
        checked = {}
        for grammar in dict.fromkeys(each.grammar for each in request.prompts if each.grammar):
            try:
                reply_bytes = await self._grammars.check(grammar.source)
            except GrammarError as error:
                raise InvalidRequestError(grammar.field, str(error)) from error
            checked[grammar] = replace(grammar, reply_bytes=reply_bytes)
        prompts = [
            replace(it, grammar=checked[it.grammar]) if it.grammar else it for it in request.prompts
        ]
        return replace(request, prompts=prompts)

    async def _watch_health(self, report: Callable[[], Awaitable[None]]) -> None:
        """Reports health, and fails the requests that have waited too long for a lost worker.

        Requests wait for a lost worker, but the clock is the outage's and not each one's.
        """
        router, last_served = self._router, time.monotonic()
        while True:
            await asyncio.sleep(RECONNECT_SECONDS)
            await report()
            router.stranded = [sequence for sequence in router.stranded if not sequence.ended]
            if self._fleet.can_serve:
                last_served = time.monotonic()
            elif time.monotonic() - last_served >= self.config.workers.wait_seconds:
                unkept = [it for it in router.stranded if not self._holds.is_kept(it.policy)]
                _fail(unkept, "the verifier is gone")
                if self._fleet.lacks_drafter and not any(it.info for it in self._fleet.drafters):
                    _fail(list(router), "the drafter is gone, and --acceptance ratio needs it")


def _describe_flags(defaults: Defaults, codec: TextCodec) -> None:
    style = codec.thinking_style(defaults.parses_reasoning)
    if style and not defaults.parses_reasoning:
        logger.warning(
            "the chat template has thinking (%s), which stays in the replies' text; "
            "--reasoning-parser auto takes it apart",
            style.opener,
        )
    elif defaults.parses_reasoning and not style:
        logger.warning(
            "--reasoning-parser auto does nothing: neither the chat template nor the tokenizer "
            "has markers for thinking"
        )
    if defaults.sampling:
        logger.info("the model's sampling defaults are %s", defaults.sampling)


async def _watch_receipts(log: ReceiptLog) -> None:
    while True:
        await asyncio.sleep(_PROBE_SECONDS)
        await asyncio.to_thread(log.probe)


def _fail(sequences: list[Sequence], cause: str) -> None:
    for sequence in sequences:
        sequence.fail(RequestError(grpc.StatusCode.UNAVAILABLE, cause))
