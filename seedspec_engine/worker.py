"""What the draft service and the verifier do alike: serve one engine, a call at a time."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import grpc

from seedspec.protocol import WorkerInfo
from seedspec.rpc import Listener
from seedspec.threads import deep_stack_executor
from seedspec.v1 import draft_pb2, verify_pb2, worker_pb2
from seedspec_engine.sequences import SequenceCache

_Result = TypeVar("_Result")


class Servable(Protocol):
    """An Engine, or a drafter that has no model."""

    @property
    def info(self) -> WorkerInfo: ...

    @property
    def cache(self) -> SequenceCache: ...

    @property
    def model_seconds(self) -> float: ...

    def return_spare_memory(self) -> None: ...


class Worker:
    """The engine runs on a thread of its own, so health checks are answered during a step."""

    def __init__(self, engine: Servable) -> None:
        self._engine = engine
        self._thread = deep_stack_executor(1, "engine")

    def info(self) -> worker_pb2.WorkerInfo:
        return self._engine.info.encode(self.load())

    def load(self) -> worker_pb2.WorkerLoad:
        cache = self._engine.cache
        return worker_pb2.WorkerLoad(
            free_pages=cache.pages.num_free,
            num_sequences=len(cache),
            kept_pages=cache.pages.num_kept,
            model_seconds=self._engine.model_seconds,
        )

    async def run_batch(
        self,
        request: draft_pb2.ProposeRequest | verify_pb2.VerifyRequest,
        context: grpc.aio.ServicerContext[Any, Any],
        work: Callable[[], _Result],
    ) -> _Result:
        if request.worker_id != self._engine.info.worker_id:
            await context.abort(
                grpc.StatusCode.FAILED_PRECONDITION, "worker_id is not this worker's: shake hands"
            )
        named = [entry.update.sequence_id for entry in request.entries]
        job = self._thread.submit(self._run_batch, request.released, named, work)
        return await asyncio.wrap_future(job)

    async def serve(self, listener: Listener, on_ready: Callable[[str], None]) -> None:
        """Runs until it is cancelled."""
        try:
            async with listener.running():
                await listener.set_serving(True)
                on_ready(listener.address)
                while True:
                    await asyncio.sleep(self._engine.cache.limits.lease_seconds / 4)
                    await asyncio.wrap_future(self._thread.submit(self._expire))
        finally:
            self._thread.shutdown(wait=False, cancel_futures=True)

    def _run_batch(
        self, released: Sequence[str], named: Sequence[str], work: Callable[[], _Result]
    ) -> _Result:
        self._engine.cache.release(released)
        try:
            return work()
        finally:
            self._engine.cache.renew(named)  # afterwards, since a step may outlast a lease
            self._engine.return_spare_memory()

    def _expire(self) -> None:
        self._engine.cache.expire()
        self._engine.return_spare_memory()
