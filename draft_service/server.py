"""The draft service's gRPC edge."""

from collections.abc import Callable
from typing import Any

import grpc

from draft_service.model_drafter import ModelDrafter
from draft_service.speculator_drafter import SpeculatorDrafter
from draft_service.suffix_drafter import SuffixDrafter
from draft_service.token_keeper import TokenKeeper
from seedspec.model_files import ModelFiles
from seedspec.protocol import Draft, ProposeEntry, Refusal
from seedspec.rpc import Listener
from seedspec.v1 import draft_pb2 as pb
from seedspec.v1 import draft_pb2_grpc
from seedspec_engine.engine import Engine
from seedspec_engine.loading import EngineConfig, load_engine, load_speculator
from seedspec_engine.models import is_speculator
from seedspec_engine.spans import traced
from seedspec_engine.worker import Endpoint, Worker

# A drafter's tokens are small, and it often shares a machine with the verifier.
KV_MEMORY_SHARE = 0.15


class DraftServicer(draft_pb2_grpc.DraftServiceServicer):
    def __init__(self, worker: Worker, drafter: ModelDrafter | TokenKeeper) -> None:
        self._worker = worker
        self._drafter = drafter

    async def Handshake(
        self, request: pb.DraftServiceHandshakeRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> pb.DraftServiceHandshakeResponse:
        return pb.DraftServiceHandshakeResponse(info=self._worker.info())

    async def Propose(
        self, request: pb.ProposeRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> pb.ProposeResponse:
        return await self._worker.run_batch(request, context, lambda: self._propose(request))

    def _propose(self, request: pb.ProposeRequest) -> pb.ProposeResponse:
        entries = list(map(ProposeEntry.decode, request.entries))
        results = [
            pb.ProposeResult(refusal=outcome.encode())
            if isinstance(outcome, Refusal)
            else pb.ProposeResult(draft=outcome.encode())
            for outcome in traced("draft", self._drafter.propose, entries, _describe)
        ]
        return pb.ProposeResponse(results=results, load=self._worker.load())


def _describe(entry: ProposeEntry, draft: Draft) -> dict[str, int]:
    return {"seedspec.tokens.drafted": len(draft.tokens)}


def load(config: EngineConfig) -> Engine | TokenKeeper:
    """Whichever `config.model` names."""
    if config.model == "suffix":
        return SuffixDrafter()
    if is_speculator(ModelFiles.locate(config.model)):
        return SpeculatorDrafter(load_speculator(config))
    return load_engine(config, KV_MEMORY_SHARE)


async def serve(
    engine: Engine | TokenKeeper, at: Endpoint, on_ready: Callable[[str], None]
) -> None:
    """Runs until it has drained, or is cancelled. `on_ready` gets the bound address."""
    listener = Listener(
        at.host, at.port, pb.DESCRIPTOR.services_by_name["DraftService"].full_name, at.tls
    )
    worker = Worker(engine, at.drain)
    servicer = DraftServicer(worker, ModelDrafter(engine) if isinstance(engine, Engine) else engine)
    draft_pb2_grpc.add_DraftServiceServicer_to_server(servicer, listener.server)
    await worker.serve(listener, on_ready)
