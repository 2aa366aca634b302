"""What the draft service and the verifier do alike: serve one engine, a batch at a time."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import grpc
import torch

from seedspec.errors import RequestError, SeedspecError, StartupError, one_line
from seedspec.tls import Tls
from seedspec.transport.drain import Drain, first_of
from seedspec.transport.listeners import ThreadedListener
from seedspec.transport.rpc import headers_of
from seedspec.transport.threads import DeepStackExecutor
from seedspec.transport.tracing import context_of, tracer
from seedspec.transport.update_access import UpdateAccess
from seedspec.v1 import worker_pb2
from seedspec.workers.messages import Refusal, WorkerInfo
from seedspec.workers.packed.arrays import PackingError
from seedspec.workers.stalls import StallWatch
from seedspec_engine.sequences import SequenceCache
from seedspec_engine.spans import Entry

logger = logging.getLogger(__name__)

_E = TypeVar("_E", bound=Entry)
_Outcome = TypeVar("_Outcome")

_SILENCE_SECONDS = 3.0  # a live gateway calls every second, so these sequences are a dead one's
_WATCH_SECONDS = 0.25
_MOST_THREADS = 1024  # an open stream holds one. They are started as they are needed.


class Servable(Protocol):
    """An Engine, or a drafter that has no keys and values."""

    @property
    def info(self) -> WorkerInfo: ...

    @property
    def cache(self) -> SequenceCache: ...

    @property
    def model_seconds(self) -> float: ...

    def return_spare_memory(self) -> None: ...


class _Request(Protocol):
    @property
    def worker_id(self) -> str: ...

    @property
    def released(self) -> Sequence[str]: ...


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    tls: Tls | None = None
    drain: Drain = field(default_factory=Drain)
    round_seconds: float = 300.0  # the worker ends if a round takes longer
    access: UpdateAccess = field(default_factory=UpdateAccess)


class Worker:
    """Serves an engine over gRPC: the part that the verifier and the draft service share.

    Each call has a thread, and runs its batches on it, taking turns at the engine.

    Handing a batch to another thread would cost more than a small model's step. Health checks and
    handshakes take no turn, so they are answered during one.
    """

    def __init__(self, engine: Servable, at: Endpoint, *service_names: str) -> None:
        self._engine, self._drain, self._round_seconds = engine, at.drain, at.round_seconds
        self._access = at.access
        self._threads = DeepStackExecutor(_MOST_THREADS, "engine")
        self.listener = ThreadedListener(at.host, at.port, service_names, at.tls, self._threads)
        self._turn = threading.Lock()
        self._stalls = StallWatch()
        self._answered_at = time.monotonic()
        self._loop = asyncio.get_running_loop()
        self._broken: asyncio.Future[None] = self._loop.create_future()

    def info(self) -> worker_pb2.WorkerInfo:
        info = self._engine.info.encode(self.load())
        info.allows_updates = self._access.root is not None
        return info

    def load(self) -> worker_pb2.WorkerLoad:
        cache = self._engine.cache
        return worker_pb2.WorkerLoad(
            free_pages=cache.free_pages,
            num_sequences=len(cache),
            kept_pages=cache.kept_pages,
            model_seconds=self._engine.model_seconds,
            draining=self._drain.requested.is_set(),
        )

    @contextmanager
    def turn(self, request: _Request, context: grpc.ServicerContext) -> Iterator[None]:
        """Holds the engine for one request. A failure within it ends the call with its cause."""
        if request.worker_id != self._engine.info.worker_id:
            context.abort(
                grpc.StatusCode.FAILED_PRECONDITION, "worker_id is not this worker's: shake hands"
            )
        with self._turn, self._stalls.round():
            if not context.is_active():
                context.abort(grpc.StatusCode.CANCELLED, "its caller gave up while it waited")
            try:
                self._engine.cache.release(request.released)
                yield
            except PackingError as error:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            except Exception as error:
                logger.exception("a batch failed")
                cause = f"{type(error).__name__}: {one_line(error)}"
                if isinstance(error, torch.AcceleratorError):  # the GPU's context is lost for good
                    self._loop.call_soon_threadsafe(self._break, f"the GPU failed: {cause}")
                    context.abort(grpc.StatusCode.UNAVAILABLE, cause)
                context.abort(grpc.StatusCode.ABORTED, cause)
            finally:
                self._answered_at = time.monotonic()

    def between_rounds(self) -> AbstractContextManager[object]:
        """Holds the engine, for a change that no round may see half made."""
        return self._turn

    @contextmanager
    def updating(
        self, context: grpc.ServicerContext, needs_key: bool = True, span: str = ""
    ) -> Iterator[None]:
        """Lasts for a call that --allow-updates turns on. A failure ends it with its cause."""
        headers = headers_of(context)
        try:
            if needs_key:
                self._access.check(headers)
            self._access.check_allowed()
            with tracer.start_span(span, context_of(headers)) if span else nullcontext():
                yield
        except RequestError as error:
            context.abort(error.code, str(error))
        except StartupError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, one_line(error, 1000))
        except Exception as error:
            logger.exception("an update failed")
            context.abort(grpc.StatusCode.INTERNAL, f"{type(error).__name__}: {one_line(error)}")

    @contextmanager
    def ending_on_failure(self, cause: str) -> Iterator[None]:
        """Ends the worker if what it guards fails, so that a new one can take its place."""
        try:
            yield
        except Exception as error:
            self._loop.call_soon_threadsafe(self._break, f"{cause}: {one_line(error)}")
            raise

    def reset_prefix_cache(self, context: grpc.ServicerContext) -> None:
        with self.updating(context), self._turn:
            self._engine.cache.pages.unpublish(lambda _: True)
            self._engine.return_spare_memory()

    def run(
        self, work: Callable[[Sequence[_E]], list[_Outcome | Refusal]], entries: Sequence[_E]
    ) -> list[_Outcome | Refusal]:
        """Runs a batch, within a turn, and renews its leases: afterwards, as it may outlast one."""
        try:
            return work(entries)
        finally:
            self._engine.cache.renew([entry.update.sequence_id for entry in entries])
            self._engine.return_spare_memory()

    async def serve(self, on_ready: Callable[[str], None]) -> None:
        """Runs until it has drained, or is cancelled."""
        try:
            async with self.listener.running():
                on_ready(self.listener.address)
                await first_of(
                    self._expire_leases(), self._watch_engine(), self._end(), self._broken
                )
        finally:
            self._threads.shutdown(wait=False, cancel_futures=True)

    def _break(self, cause: str) -> None:
        if not self._broken.done():
            self._broken.set_exception(SeedspecError(cause))

    async def _end(self) -> None:
        """Gateways move their sequences away when they hear that it is draining, if they can."""

        def is_unused() -> bool:
            is_forgotten = time.monotonic() - self._answered_at > _SILENCE_SECONDS
            return not self._turn.locked() and (is_forgotten or not len(self._engine.cache))

        await self._drain.requested.wait()
        self.listener.set_serving(False)
        await self._drain.wait_until(is_unused)

    async def _watch_engine(self) -> None:
        """Reports NOT_SERVING while a round has stalled, and raises if one outlasts its limit.

        It counts its own waits and not the clock, so that a process which was paused is not ended.
        """
        watched, waited, has_stalled = None, 0.0, False
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            before, watched = watched, self._stalls.started_at
            waited = waited + _WATCH_SECONDS if watched and watched == before else 0.0
            if waited > self._round_seconds:
                raise SeedspecError(
                    f"the engine has hung: a round took over {self._round_seconds:g} seconds"
                )
            if has_stalled != self._stalls.has_stalled:
                has_stalled = not has_stalled
                logger.warning("a round has stalled" if has_stalled else "the round has ended")
                self.listener.set_serving(not (has_stalled or self._drain.requested.is_set()))

    async def _expire_leases(self) -> None:
        while True:
            await asyncio.sleep(self._engine.cache.limits.lease_seconds / 4)
            await self._loop.run_in_executor(self._threads, self._expire)

    def _expire(self) -> None:
        with self._turn:
            self._engine.cache.expire()
            self._engine.return_spare_memory()
