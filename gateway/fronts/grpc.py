"""The public gRPC API: a thin translation onto the gateway."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from gateway.core import Gateway
from gateway.validation.request import DecodedPrompt
from seedspec.errors import RequestError
from seedspec.parameters import Parameters
from seedspec.transport import api_messages
from seedspec.types import Completion
from seedspec.v1 import generation_pb2 as pb
from seedspec.v1 import generation_pb2_grpc

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["GenerationService"].full_name


@asynccontextmanager
async def _status_codes(context: grpc.aio.ServicerContext[Any, Any]) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        await context.abort(error.code, str(error))


def _headers(context: grpc.aio.ServicerContext[Any, Any]) -> dict[str, str]:
    pairs: Any = context.invocation_metadata() or ()
    return {name: value for name, value in pairs if isinstance(value, str)}


def _decode(
    request: pb.GenerateRequest | pb.GenerateStreamRequest,
) -> tuple[list[DecodedPrompt], Parameters]:
    prompts = [
        api_messages.decode_prompt(p, f"prompts[{i}]") for i, p in enumerate(request.prompts)
    ]
    return prompts, api_messages.decode_parameters(request.parameters)


class GenerationServicer(generation_pb2_grpc.GenerationServiceServicer):
    """The public gRPC service.

    When a client leaves, gRPC cancels its handler, and that cancels the request.
    """

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def Generate(
        self, request: pb.GenerateRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> pb.GenerateResponse:
        async with _status_codes(context), self._generate(request, context) as pieces:
            replies = Completion.join_all([piece async for piece in pieces])
        return pb.GenerateResponse(completions=map(api_messages.encode_completion, replies))

    # It writes instead of yielding, because gRPC may not close a handler's generator promptly.
    async def GenerateStream(  # type: ignore[override]
        self, request: pb.GenerateStreamRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> None:
        async with _status_codes(context), self._generate(request, context) as pieces:
            async for piece in pieces:
                completion = api_messages.encode_completion(piece)
                await context.write(pb.GenerateStreamResponse(completion=completion))

    async def Replay(
        self, request: pb.ReplayRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> pb.ReplayResponse:
        async with _status_codes(context):
            with self._gateway.receive(_headers(context)) as watch:
                audit = await self._gateway.replay(watch, request.receipt, request.cache_salt)
        return api_messages.encode_audit(audit)

    async def GetModel(
        self, request: pb.GetModelRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> pb.GetModelResponse:
        async with _status_codes(context):
            self._gateway.keys.check(_headers(context))
            return pb.GetModelResponse(model=api_messages.encode_model(self._gateway.model))

    @asynccontextmanager
    async def _generate(
        self,
        request: pb.GenerateRequest | pb.GenerateStreamRequest,
        context: grpc.aio.ServicerContext[Any, Any],
    ) -> AsyncIterator[AsyncIterator[Completion]]:
        with self._gateway.receive(_headers(context)) as watch:
            valid = await self._gateway.validate(watch, *await asyncio.to_thread(_decode, request))
            async with self._gateway.generate(watch, valid) as pieces:
                yield pieces
