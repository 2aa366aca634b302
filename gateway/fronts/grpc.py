"""The public gRPC API: a thin translation onto the gateway.

Its handlers take and write bytes, since gRPC would parse and serialise any size of message on the
event loop.
"""

import io
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import islice
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from gateway.core import Gateway
from gateway.memory import Share
from gateway.observing.requests import ID_HEADER, RequestWatch, new_request_id
from gateway.replies.delivery import Delivery, is_long
from gateway.validation.request import DecodedPrompt
from gateway.validation.sizes import check_json_size, check_message_size
from seedspec.errors import InvalidRequestError, RequestError
from seedspec.parameters import Parameters
from seedspec.transport import api_messages
from seedspec.transport.rpc import headers_of
from seedspec.types import Completion
from seedspec.v1 import generation_pb2 as pb

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["GenerationService"].full_name

Context: TypeAlias = grpc.aio.ServicerContext[Any, Any]
_Message = TypeVar("_Message", bound=Message)
_LOGPROBS_A_PART = 16


class GenerationServicer:
    """The public gRPC service.

    When a client leaves, gRPC cancels its handler, and that cancels the request.
    """

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def add_to(self, server: grpc.aio.Server) -> None:
        # Generate writes its one response as a stream would, and so knows when that has been sent.
        # Both write instead of yielding, because gRPC may not close a handler's generator promptly.
        handlers: dict[str, Any] = {
            "Generate": grpc.unary_stream_rpc_method_handler(self._generate),
            "GenerateStream": grpc.unary_stream_rpc_method_handler(self._generate_stream),
            "Replay": grpc.unary_unary_rpc_method_handler(self._replay),
            "GetModel": grpc.unary_unary_rpc_method_handler(self._get_model),
        }
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)]
        )

    async def _generate(self, data: bytes, context: Context) -> None:
        with self._gateway.admission.output.share() as unsent:
            async with status_codes(context), self._running(data, context, True) as delivery:
                parts = _whole_response(await delivery.whole())
                response = await _gather(delivery.in_turns(parts), unsent)
            await context.write(response)

    async def _generate_stream(self, data: bytes, context: Context) -> None:
        with self._gateway.admission.output.share() as unsent:
            async with status_codes(context), self._running(data, context, False) as delivery:
                async for piece in delivery.pieces:
                    if is_long(piece):
                        parts = delivery.in_turns(_long_piece(piece))
                        await context.write(await _gather(parts, unsent))
                        unsent.add(-unsent.size)
                    else:
                        completion = api_messages.encode_completion(piece)
                        response = pb.GenerateStreamResponse(completion=completion)
                        await context.write(response.SerializeToString())

    async def _replay(self, data: bytes, context: Context) -> bytes:
        def decode() -> tuple[str, str]:
            request = parse(pb.ReplayRequest, data)
            return request.receipt, request.cache_salt

        async with status_codes(context), self._receiving("replay", data, context) as watch:
            audit = await self._gateway.replay(watch, decode, len(data))
        return api_messages.encode_audit(audit).SerializeToString()

    async def _get_model(self, _: bytes, context: Context) -> bytes:
        async with status_codes(context):
            self._gateway.keys.check(headers_of(context))
            catalog = await self._gateway.latest_catalog()
        base, *adapters = map(api_messages.encode_model, catalog.models)
        return pb.GetModelResponse(model=base, adapters=adapters).SerializeToString()

    @asynccontextmanager
    async def _receiving(
        self, operation: str, data: bytes, context: Context
    ) -> AsyncIterator[RequestWatch]:
        request_id = new_request_id("req")
        context.set_trailing_metadata([(ID_HEADER, request_id)])
        await context.send_initial_metadata([(ID_HEADER, request_id)])
        with (
            self._gateway.receive(request_id, operation, headers_of(context)) as watch,
            self._gateway.admission.input.share() as share,
        ):
            share.require(len(data))
            yield watch

    @asynccontextmanager
    async def _running(
        self, data: bytes, context: Context, is_whole: bool
    ) -> AsyncIterator[Delivery]:
        gateway = self._gateway
        kind = pb.GenerateRequest if is_whole else pb.GenerateStreamRequest
        async with self._receiving("text_completion", data, context) as watch:
            valid = await gateway.validate(
                watch, lambda: _decode(parse(kind, data), watch), len(data)
            )
            async with gateway.generate(watch, valid, is_whole) as delivery:
                yield delivery


@asynccontextmanager
async def status_codes(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        await context.abort(error.code, str(error))


def parse(kind: type[_Message], data: bytes) -> _Message:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequestError("request", f"is not a {kind.__name__}") from None


def _decode(request: Any, watch: RequestWatch) -> tuple[list[DecodedPrompt], Parameters]:
    """Returns the prompts and parameters of either kind of request."""
    check_message_size(request, "request")
    if chats := [prompt.chat for prompt in request.prompts if prompt.HasField("chat")]:
        watch.name_operation("chat")
    schemas = [tool.parameters for chat in chats for tool in chat.tools]
    variables = [chat.chat_template_kwargs for chat in chats]
    check_json_size([*schemas, *variables, request.parameters.json_schema], "request")
    prompts = [
        api_messages.decode_prompt(p, f"prompts[{i}]") for i, p in enumerate(request.prompts)
    ]
    return prompts, api_messages.decode_parameters(request.parameters)


async def _gather(parts: AsyncIterator[bytes], unsent: Share) -> bytes:
    """Returns a long message, and counts it in `unsent`.

    Once it is written, gRPC keeps it until it is read or the client leaves, even if the call has
    failed. So that share outlasts the request, and is never evicted.
    """
    with io.BytesIO() as message:
        async for part in parts:
            unsent.require(message.write(part))
        return message.getvalue()


def _whole_response(replies: Iterable[Completion]) -> Iterator[bytes]:
    """Yields a GenerateResponse in parts. Messages that are concatenated parse as their merger."""
    for reply in replies:
        response = pb.GenerateResponse()
        yield from _fill(response.completions.add(), reply)
        yield response.SerializeToString()


def _long_piece(piece: Completion) -> Iterator[bytes]:
    response = pb.GenerateStreamResponse()
    yield from _fill(response.completion, piece)
    yield response.SerializeToString()


def _fill(message: pb.Completion, piece: Completion) -> Iterator[bytes]:
    """Encodes a piece into a message. It yields nothing but a chance to pause, now and then."""
    short = replace(piece, logprobs=(), prompt_logprobs=(), sampling_mask=())
    message.CopyFrom(api_messages.encode_completion(short))
    for mask in piece.sampling_mask:
        message.sampling_mask.add(ids=mask)
        yield b""
    for field, logprobs in [
        (message.logprobs, piece.logprobs),
        (message.prompt_logprobs, piece.prompt_logprobs),
    ]:
        entries = iter(logprobs)
        while some := list(islice(entries, _LOGPROBS_A_PART)):
            field.extend(map(api_messages.encode_logprobs, some))
            yield b""
