"""The gateway without its fronts: takes requests, and keeps the workers connected."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

import grpc

from gateway.compatibility import Compatibility
from gateway.config import GatewayConfig
from gateway.lane import Lane
from gateway.links import DrafterLink, VerifierLink, WorkerError, WorkerLink
from gateway.reply import ReplyBuilder
from gateway.request import validate
from gateway.sequence import Sequence
from gateway.text.codec import TextCodec
from seedspec.errors import RequestError
from seedspec.types import Chat, Completion, ModelInfo, Parameters

logger = logging.getLogger(__name__)

_RECONNECT_SECONDS = 0.25


class Gateway:
    def __init__(self, config: GatewayConfig, codec: TextCodec) -> None:
        self._codec = codec
        self._workers = Compatibility(codec, config.served_model_name or config.model)
        self._drafters = [DrafterLink(a, self._workers.check_drafter) for a in config.drafters]
        self.lanes = [
            Lane(VerifierLink(address, self._workers.check_verifier), self._drafters, config)
            for address in config.verifiers
        ]

    @property
    def ready(self) -> bool:
        return any(lane.verifier.info for lane in self.lanes)

    @property
    def model(self) -> ModelInfo:
        if self._workers.model is None:
            raise RequestError(grpc.StatusCode.UNAVAILABLE, "no verifier has connected yet")
        return self._workers.model

    @contextlib.asynccontextmanager
    async def generate(
        self, prompt: str | list[int] | Chat, parameters: Parameters
    ) -> AsyncIterator[AsyncIterator[Completion]]:
        """Gives the reply's pieces. Leaving the context cancels what remains of the request."""
        model = self.model
        # Tokenising a long prompt takes a while, and other streams must keep flowing.
        request = await asyncio.to_thread(validate, prompt, parameters, self._codec, model)
        sequence = Sequence(request, ReplyBuilder(request, self._codec, model.fingerprint))
        lane = min(self.lanes, key=lambda lane: (not lane.verifier.info, len(lane.scheduler)))
        lane.submit(sequence)
        try:
            yield sequence.pieces()
        finally:
            sequence.ended = True

    async def connect(self) -> None:
        """Waits for a verifier. Raises StartupError if a worker that answers is the wrong one."""
        verifiers = [lane.verifier for lane in self.lanes]
        for link, error in await _connect_all(verifiers):
            logger.info("waiting for %s (%s)", link.name, error)
        while not self.ready:
            await asyncio.sleep(_RECONNECT_SECONDS)
            await _connect_all(verifiers)
        for link, error in await _connect_all(self._drafters):
            logger.warning("starting without %s (%s)", link.name, error)

    async def run(self, on_link_change: Callable[[], Awaitable[None]]) -> None:
        """Runs until it is cancelled. A crash in any part ends the whole."""
        async with asyncio.TaskGroup() as tasks:
            for lane in self.lanes:
                tasks.create_task(lane.run(on_link_change))
            for drafter in self._drafters:
                tasks.create_task(_keep_connected(drafter))

    async def aclose(self) -> None:
        for link in (*self._drafters, *(lane.verifier for lane in self.lanes)):
            await link.close()


async def _connect_all(links: Iterable[WorkerLink]) -> list[tuple[WorkerLink, WorkerError]]:
    """Returns those that did not answer."""
    absent = []
    for link in links:
        try:
            await link.connect()
        except WorkerError as error:
            absent.append((link, error))
    return absent


async def _keep_connected(link: WorkerLink) -> None:
    while True:
        await asyncio.sleep(_RECONNECT_SECONDS)
        if link.info is None:
            await link.try_connect()
