"""The gateway without its fronts: admits requests, and hands their replies to the fleet."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping

import grpc

from gateway.admission import Admission
from gateway.config import GatewayConfig
from gateway.fleet.compatibility import Compatibility
from gateway.fleet.membership import RECONNECT_SECONDS, Fleet
from gateway.fronts.api_keys import ApiKeys
from gateway.observing.metrics import Metrics
from gateway.observing.requests import RequestWatch
from gateway.receipts.audit import read_replay
from gateway.receipts.findings import compare
from gateway.receipts.issuing import check_size, with_receipts
from gateway.receipts.log import ReceiptLog
from gateway.replies.builder import ReplyBuilder
from gateway.replies.outbox import Outbox
from gateway.rounds.lane import Lane
from gateway.rounds.sequence import Sequence
from gateway.text.codec import TextCodec
from gateway.validation.grammar_check import GrammarChecker
from gateway.validation.request import DecodedPrompt, ValidRequest, validate
from seedspec.errors import InvalidRequestError, RequestError
from seedspec.model.grammar import GrammarError
from seedspec.parameters import Parameters
from seedspec.types import Audit, Chat, Completion, ModelInfo


class Gateway:
    """Serves requests for both fronts.

    A front calls `receive`, and within that `validate` and then `generate`, or else `replay`.
    """

    def __init__(self, config: GatewayConfig, codec: TextCodec) -> None:
        config.draft.check(has_drafter=bool(config.drafters))
        self.config, self.codec = config, codec
        self.keys = ApiKeys(config.api_keys)
        self.admission = Admission(config.requests)
        self.metrics = Metrics()
        self._name = config.served_model_name or config.model
        self._workers = Compatibility(codec, self._name, config.draft)
        self._fleet = Fleet(config, self._workers, self.metrics)
        self._router = self._fleet.router
        self._grammars = GrammarChecker(codec.tokenizer)
        self._receipts = ReceiptLog(config.receipts) if config.receipts else None
        self.metrics.watch_workers(lambda: self._fleet.links)
        self.metrics.queue_depth.set_function(
            lambda: len(self._router.stranded) + sum(len(it.scheduler.waiting) for it in self.lanes)
        )

    @property
    def lanes(self) -> list[Lane]:
        return self._router.lanes

    @property
    def ready(self) -> bool:
        return self._fleet.can_serve and not self.admission.draining

    @property
    def is_idle(self) -> bool:
        """Whether it has no request, and its workers have been told so."""
        is_owing = any(link.info and link.has_releases for link in self._fleet.links)
        return self.admission.is_idle and not is_owing and not any(self._router)

    @property
    def model(self) -> ModelInfo:
        if self._workers.model is None:
            absent = "drafter" if self._router.has_open_lane else "verifier"
            raise RequestError(grpc.StatusCode.UNAVAILABLE, f"no {absent} has connected yet")
        return self._workers.model

    @contextlib.contextmanager
    def receive(self, headers: Mapping[str, str]) -> Iterator[RequestWatch]:
        """Lasts as long as the request. Without a key, one leaves no mark but the refusal."""
        self.keys.check(headers)
        watch = RequestWatch(headers, self._name, self.metrics, self.config.record_prompts)
        try:
            with self.admission.in_progress():
                yield watch
        except RequestError as error:
            watch.end(error.code.name)
            raise
        except BaseException as error:
            watch.end("INTERNAL" if isinstance(error, Exception) else "CANCELLED")
            raise
        watch.end("")

    async def validate(
        self, watch: RequestWatch, prompts: list[DecodedPrompt], parameters: Parameters
    ) -> ValidRequest:
        """Checks a request, and returns it with its prompts tokenised.

        Tokenising and compiling take a while, so they run beside the other streams.
        """
        if any(isinstance(prompt, Chat) for prompt in prompts):
            watch.name_operation("chat")
        with self.admission.holding(1, 0):
            request = await asyncio.to_thread(validate, prompts, parameters, self.codec, self.model)
            if self._receipts or request.return_receipt:
                await asyncio.to_thread(check_size, request)
            await self._check_grammars(request)
        watch.describe(request, self.model.fingerprint)
        return request

    @contextlib.asynccontextmanager
    async def generate(
        self, watch: RequestWatch, request: ValidRequest
    ) -> AsyncIterator[AsyncIterator[Completion]]:
        """Gives the pieces of all its replies. Leaving the context cancels what remains of them."""
        sequences: list[Sequence] = []
        async with self.admission.generating(request) as on_settled:
            outbox = Outbox(request.num_replies, self.config.requests.max_unread_bytes, on_settled)
            try:
                for index in range(request.num_replies):
                    reply = ReplyBuilder(request, index, self.codec, self.model.fingerprint)
                    sequences.append(Sequence(request, index, reply, outbox, watch.watch_reply()))
                    if choice := index % request.n:
                        sequences[index].leader = sequences[index - choice]
                    self._router.place(sequences[-1:])
                    await asyncio.sleep(0)  # hashing thousands of prompts must not hold up rounds
                pieces, log = outbox.pieces(), self._receipts if request.recorded is None else None
                if log or request.return_receipt:
                    pieces = with_receipts(pieces, request, self.model, log)
                yield pieces
            finally:
                for sequence in sequences:
                    sequence.cancel()

    async def replay(self, watch: RequestWatch, text: str, cache_salt: str) -> Audit:
        """Audits a receipt: generates its reply again, with its own tokens as one long draft."""
        watch.name_operation("replay")
        with self.admission.holding(1, 0):
            receipt, request = await asyncio.to_thread(
                read_replay, text, cache_salt, self.model, self.codec.vocabulary
            )
            await self._check_grammars(request)
        watch.describe(request, self.model.fingerprint)
        async with self.generate(watch, request) as pieces:
            return await compare(receipt, pieces, self.codec)

    async def connect(self) -> None:
        """Waits until it is ready. Raises StartupError if a worker that answers is a wrong one."""
        await self._fleet.connect()

    async def run(self, report_health: Callable[[], Awaitable[None]]) -> None:
        """Runs until it is cancelled. A crash in any part ends the whole."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._fleet.run())
                tasks.create_task(self._watch_health(report_health))
        finally:
            _fail(list(self._router), "the gateway is shutting down")

    async def aclose(self) -> None:
        self._grammars.close()
        await self._fleet.aclose()

    async def _check_grammars(self, request: ValidRequest) -> None:
        for grammar in dict.fromkeys(each.grammar for each in request.prompts if each.grammar):
            try:
                await self._grammars.check(grammar.source)
            except GrammarError as error:
                raise InvalidRequestError(grammar.field, str(error)) from error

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
                _fail(router.stranded, "the verifier is gone")
                if self._fleet.lacks_drafter and not any(it.info for it in self._fleet.drafters):
                    _fail(list(router), "the drafter is gone, and --acceptance ratio needs it")


def _fail(sequences: list[Sequence], cause: str) -> None:
    for sequence in sequences:
        sequence.fail(RequestError(grpc.StatusCode.UNAVAILABLE, cause))
