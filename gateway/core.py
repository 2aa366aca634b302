"""The gateway without its fronts: takes requests, and keeps the workers connected."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable

import grpc

from gateway.compatibility import Compatibility
from gateway.config import GatewayConfig
from gateway.lane import Lane
from gateway.links import DrafterLink, VerifierLink, WorkerError, WorkerLink
from gateway.reply import ReplyBuilder
from gateway.sequence import Outbox, Sequence
from gateway.text.codec import TextCodec
from gateway.validation.grammar_check import GrammarChecker
from gateway.validation.request import DecodedPrompt, ValidRequest, validate
from seedspec.errors import InvalidRequestError, RequestError
from seedspec.grammar import GrammarError
from seedspec.sampling import Acceptance
from seedspec.types import Completion, ModelInfo, Parameters

logger = logging.getLogger(__name__)

_RECONNECT_SECONDS = 0.25


class Gateway:
    def __init__(self, config: GatewayConfig, codec: TextCodec) -> None:
        config.draft.check(has_drafter=bool(config.drafters))
        self.codec = codec
        self._needs_drafter = config.draft.acceptance is Acceptance.ratio
        self._grammars = GrammarChecker(codec.tokenizer)
        self._workers = Compatibility(codec, config.served_model_name or config.model, config.draft)
        self._drafters = [DrafterLink(a, self._workers.check_drafter) for a in config.drafters]
        self.lanes = [
            Lane(VerifierLink(address, self._workers.check_verifier), self._drafters, config)
            for address in config.verifiers
        ]

    @property
    def ready(self) -> bool:
        has_drafter = not self._needs_drafter or any(link.info for link in self._drafters)
        return has_drafter and any(lane.verifier.info for lane in self.lanes)

    @property
    def model(self) -> ModelInfo:
        if self._workers.model is None:
            absent = "drafter" if any(lane.verifier.info for lane in self.lanes) else "verifier"
            raise RequestError(grpc.StatusCode.UNAVAILABLE, f"no {absent} has connected yet")
        return self._workers.model

    async def validate(self, prompts: list[DecodedPrompt], parameters: Parameters) -> ValidRequest:
        """Tokenising and compiling take a while, so they run beside the other streams."""
        request = await asyncio.to_thread(validate, prompts, parameters, self.codec, self.model)
        for grammar in dict.fromkeys(each.grammar for each in request.prompts if each.grammar):
            try:
                await self._grammars.check(grammar.source)
            except GrammarError as error:
                raise InvalidRequestError(grammar.field, str(error)) from error
        return request

    @contextlib.asynccontextmanager
    async def generate(self, request: ValidRequest) -> AsyncIterator[AsyncIterator[Completion]]:
        """Gives the pieces of all its replies. Leaving the context cancels what remains of them."""
        outbox: Outbox = asyncio.Queue()
        sequences: list[Sequence] = []
        try:
            for index in range(request.num_replies):
                reply = ReplyBuilder(request, index, self.codec, self.model.fingerprint)
                sequences.append(Sequence(request, index, reply, outbox))
                if choice := index % request.n:  # it joins its prompt's first reply
                    sequences[index].leader = sequences[index - choice]
                else:
                    lane = min(self.lanes, key=lambda it: (not it.verifier.info, len(it.scheduler)))
                lane.submit(sequences[index])
                await asyncio.sleep(0)  # hashing thousands of prompts must not hold up the rounds
            yield _pieces(outbox, len(sequences))
        finally:
            for sequence in sequences:
                sequence.ended = True

    async def connect(self) -> None:
        """Waits until it is ready. Raises StartupError if a worker that answers is a wrong one."""
        await _wait_for_any([lane.verifier for lane in self.lanes])
        if self._needs_drafter:
            await _wait_for_any(self._drafters)
        else:
            for link, error in await _connect_all(self._drafters):
                logger.warning("starting without %s (%s)", link.name, error)

    async def run(self, on_link_change: Callable[[], Awaitable[None]]) -> None:
        """Runs until it is cancelled. A crash in any part ends the whole."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for lane in self.lanes:
                    tasks.create_task(lane.run(on_link_change))
                for drafter in self._drafters:
                    tasks.create_task(_keep_connected(drafter, on_link_change))
        finally:
            for lane in self.lanes:
                lane.abandon("the gateway is shutting down")

    async def aclose(self) -> None:
        self._grammars.close()
        for link in (*self._drafters, *(lane.verifier for lane in self.lanes)):
            await link.close()


async def _pieces(outbox: Outbox, num_replies: int) -> AsyncIterator[Completion]:
    while num_replies:
        piece = await outbox.get()
        if isinstance(piece, RequestError):
            raise piece
        num_replies -= piece.finish_reason is not None
        yield piece


async def _connect_all(links: Iterable[WorkerLink]) -> list[tuple[WorkerLink, WorkerError]]:
    """Returns those that did not answer."""
    absent = []
    for link in links:
        try:
            await link.connect()
        except WorkerError as error:
            absent.append((link, error))
    return absent


async def _wait_for_any(links: Collection[WorkerLink]) -> None:
    for link, error in await _connect_all(links):
        logger.info("waiting for %s (%s)", link.name, error)
    while not any(link.info for link in links):
        await asyncio.sleep(_RECONNECT_SECONDS)
        await _connect_all(links)


async def _keep_connected(link: WorkerLink, on_link_change: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(_RECONNECT_SECONDS)
        if link.info is None:
            await link.try_connect()
            await on_link_change()
