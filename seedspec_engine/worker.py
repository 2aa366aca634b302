"""What the draft service and the verifier do alike: serve one engine, a call at a time."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias, TypeVar

import grpc
import torch

from seedspec.drain import Drain, first_of
from seedspec.errors import SeedspecError, one_line
from seedspec.protocol import WorkerInfo
from seedspec.rpc import Listener
from seedspec.threads import deep_stack_executor
from seedspec.tls import Tls
from seedspec.v1 import draft_pb2, verify_pb2, worker_pb2
from seedspec_engine.sequences import SequenceCache

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_Request: TypeAlias = draft_pb2.ProposeRequest | verify_pb2.VerifyRequest

_SILENCE_SECONDS = 3.0  # a live gateway calls every second, so these sequences are a dead one's


class Servable(Protocol):
    """An Engine, or a drafter that has no keys and values."""

    @property
    def info(self) -> WorkerInfo: ...

    @property
    def cache(self) -> SequenceCache: ...

    @property
    def model_seconds(self) -> float: ...

    def return_spare_memory(self) -> None: ...


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    tls: Tls | None = None
    drain: Drain = field(default_factory=Drain)


class Worker:
    """The engine runs on a thread of its own, so health checks are answered during a step."""

    def __init__(self, engine: Servable, drain: Drain) -> None:
        self._engine = engine
        self._drain = drain
        self._thread = deep_stack_executor(1, "engine")
        self._num_calls = 0  # in progress
        self._answered_at = time.monotonic()
        self._broken: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def info(self) -> worker_pb2.WorkerInfo:
        return self._engine.info.encode(self.load())

    def load(self) -> worker_pb2.WorkerLoad:
        cache = self._engine.cache
        return worker_pb2.WorkerLoad(
            free_pages=cache.pages.num_free,
            num_sequences=len(cache),
            kept_pages=cache.pages.num_kept,
            model_seconds=self._engine.model_seconds,
            draining=self._drain.requested.is_set(),
        )

    async def run_batch(
        self,
        request: _Request,
        context: grpc.aio.ServicerContext[Any, Any],
        work: Callable[[], _Result],
    ) -> _Result:
        if request.worker_id != self._engine.info.worker_id:
            await context.abort(
                grpc.StatusCode.FAILED_PRECONDITION, "worker_id is not this worker's: shake hands"
            )
        self._num_calls += 1
        try:
            return await asyncio.wrap_future(self._thread.submit(self._run_batch, request, work))
        except Exception as error:
            logger.exception("a batch failed")
            cause = f"{type(error).__name__}: {one_line(error)}"
            if isinstance(error, torch.AcceleratorError):  # the GPU's context is lost for good
                if not self._broken.done():
                    self._broken.set_exception(SeedspecError(f"the GPU failed: {cause}"))
                await context.abort(grpc.StatusCode.UNAVAILABLE, cause)
            await context.abort(grpc.StatusCode.ABORTED, cause)
        finally:
            self._num_calls -= 1
            self._answered_at = time.monotonic()

    async def serve(self, listener: Listener, on_ready: Callable[[str], None]) -> None:
        """Runs until it has drained, or is cancelled."""
        try:
            async with listener.running(self._drain):
                await listener.set_serving(True)
                on_ready(listener.address)
                await first_of(self._expire_leases(), self._end(listener), self._broken)
        finally:
            self._thread.shutdown(wait=False, cancel_futures=True)

    async def _end(self, listener: Listener) -> None:
        """Gateways move their sequences away when they hear that it is draining, if they can."""

        def is_unused() -> bool:
            is_forgotten = time.monotonic() - self._answered_at > _SILENCE_SECONDS
            return not self._num_calls and (is_forgotten or not len(self._engine.cache))

        await self._drain.requested.wait()
        await listener.set_serving(False)
        await self._drain.wait_until(is_unused)

    async def _expire_leases(self) -> None:
        while True:
            await asyncio.sleep(self._engine.cache.limits.lease_seconds / 4)
            await asyncio.wrap_future(self._thread.submit(self._expire))

    def _run_batch(self, request: _Request, work: Callable[[], _Result]) -> _Result:
        named = [entry.update.sequence_id for entry in request.entries]
        self._engine.cache.release(request.released)
        try:
            return work()
        finally:
            self._engine.cache.renew(named)  # afterwards, since a step may outlast a lease
            self._engine.return_spare_memory()

    def _expire(self) -> None:
        self._engine.cache.expire()
        self._engine.return_spare_memory()
