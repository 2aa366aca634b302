"""The verifier's gRPC edge."""

from collections.abc import Callable
from typing import Any

import grpc

from seedspec.protocol import Refusal, Verdict, VerifyEntry
from seedspec.rpc import Listener
from seedspec.v1 import verify_pb2 as pb
from seedspec.v1 import verify_pb2_grpc
from seedspec_engine.engine import Engine
from seedspec_engine.spans import traced
from seedspec_engine.worker import Endpoint, Worker
from verify_service.verifier import Verifier

# Of the memory that the weights leave, what the KV pool may grow to unless it is given a size.
KV_MEMORY_SHARE = 0.6


class VerifyServicer(verify_pb2_grpc.VerifyServiceServicer):
    def __init__(self, worker: Worker, verifier: Verifier) -> None:
        self._worker = worker
        self._verifier = verifier

    async def Handshake(
        self, request: pb.VerifyServiceHandshakeRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> pb.VerifyServiceHandshakeResponse:
        return pb.VerifyServiceHandshakeResponse(info=self._worker.info())

    async def Verify(
        self, request: pb.VerifyRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> pb.VerifyResponse:
        return await self._worker.run_batch(request, context, lambda: self._verify(request))

    def _verify(self, request: pb.VerifyRequest) -> pb.VerifyResponse:
        entries = list(map(VerifyEntry.decode, request.entries))
        results = [
            pb.VerifyResult(refusal=outcome.encode())
            if isinstance(outcome, Refusal)
            else pb.VerifyResult(verdict=outcome.encode())
            for outcome in traced("verify", self._verifier.verify, entries, _describe)
        ]
        return pb.VerifyResponse(results=results, load=self._worker.load())


def _describe(entry: VerifyEntry, verdict: Verdict) -> dict[str, int]:
    return {
        "seedspec.tokens.drafted": len(entry.draft),
        "seedspec.tokens.accepted": verdict.num_accepted,
    }


async def serve(engine: Engine, at: Endpoint, on_ready: Callable[[str], None]) -> None:
    """Runs until it has drained, or is cancelled. `on_ready` gets the bound address."""
    listener = Listener(
        at.host, at.port, pb.DESCRIPTOR.services_by_name["VerifyService"].full_name, at.tls
    )
    worker = Worker(engine, at.drain)
    servicer = VerifyServicer(worker, Verifier(engine))
    verify_pb2_grpc.add_VerifyServiceServicer_to_server(servicer, listener.server)
    await worker.serve(listener, on_ready)
