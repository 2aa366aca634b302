"""The Python client, sync and async.

with Client() as client:
    print(client.generate("Once upon a time", seed=7, max_tokens=32).text)
"""

from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeVar, Unpack

import grpc
from google.protobuf.message import Message

from seedspec.admin import Admin, AsyncAdmin, method_for
from seedspec.errors import InvalidRequestError, RequestError
from seedspec.parameters import Parameters
from seedspec.tls import Tls
from seedspec.transport import api_messages
from seedspec.transport.otel_settings import configured_propagator
from seedspec.transport.rpc import keepalive, open_async_channel, open_channel
from seedspec.types import Audit, Completion, ModelInfo, Prompt
from seedspec.v1 import generation_pb2 as pb
from seedspec.v1.admin_pb2_grpc import AdminServiceStub
from seedspec.v1.generation_pb2_grpc import GenerationServiceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"
_OPTIONS = [
    *keepalive(every_seconds=20, patience_seconds=20),
    ("grpc.max_receive_message_length", -1),  # the gateway bounds a response
]

_Request = TypeVar("_Request", pb.GenerateRequest, pb.GenerateStreamRequest)


def _request(kind: type[_Request], prompts: Sequence[Prompt], parameters: Parameters) -> _Request:
    if isinstance(prompts, str):
        raise InvalidRequestError("prompts", "must be a list of prompts, not one string")
    encoded = [
        api_messages.encode_prompt(prompt, f"prompts[{i}]") for i, prompt in enumerate(prompts)
    ]
    return kind(prompts=encoded, parameters=api_messages.encode_parameters(parameters))


def _metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    """Returns a call's metadata: the key, and the caller's current span as the request's parent."""
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    configured_propagator().inject(headers)
    return tuple((name.lower(), value) for name, value in headers.items())


def _require_one_reply(parameters: Parameters) -> None:
    if parameters.get("n") not in (None, 1):
        raise InvalidRequestError("n", "generate returns one reply; use generate_many or stream")


@contextmanager
def _request_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        code, details = error.code(), error.details() or error.code().name
        if code is grpc.StatusCode.INVALID_ARGUMENT:
            field, _, problem = details.partition(": ")
            raise InvalidRequestError(field, problem) from None
        if code is grpc.StatusCode.UNAVAILABLE:
            details = f"the server at {address} is unavailable: {details}"
        raise RequestError(code, details) from None


class Client(Admin):
    """A connection to a gateway, which threads may share.

    A prompt is text, a list of token ids, or a list of chat messages. A failed call raises
    RequestError. `timeout` is in seconds, and covers the whole reply. Updates send `admin_key`, or
    without one `api_key`.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: Tls | None = None,
        admin_key: str | None = None,
    ) -> None:
        self.address = address
        self._api_key, self._admin_key = api_key or admin_key, admin_key or api_key
        self._channel = open_channel(address, tls, _OPTIONS)
        self._stub = GenerationServiceStub(self._channel)
        self._admin_stub = AdminServiceStub(self._channel)

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **parameters: Unpack[Parameters]
    ) -> Completion:
        _require_one_reply(parameters)
        return self.generate_many([prompt], timeout=timeout, **parameters)[0]

    def generate_many(
        self,
        prompts: Sequence[Prompt],
        *,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> list[Completion]:
        """Returns `n` replies for the first prompt, then `n` for the next, and so on."""
        request = _request(pb.GenerateRequest, prompts, parameters)
        with _request_errors(self.address):
            response = self._stub.Generate(
                request, timeout=timeout, metadata=_metadata(self._api_key)
            )
        return list(map(api_messages.decode_completion, response.completions))

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **parameters: Unpack[Parameters]
    ) -> Generator[Completion, None, None]:
        """Yields the `n` replies in pieces. Closing the generator cancels the request."""
        request = _request(pb.GenerateStreamRequest, [prompt], parameters)
        call = self._stub.GenerateStream(
            request, timeout=timeout, metadata=_metadata(self._api_key)
        )
        try:
            with _request_errors(self.address):
                for response in call:
                    yield api_messages.decode_completion(response.completion)
        finally:
            call.cancel()

    def replay(
        self,
        receipt: str | Mapping[str, Any],
        *,
        cache_salt: str | None = None,
        timeout: float | None = None,
    ) -> Audit:
        """Audits a receipt.

        One that is malformed, or has another fingerprint, raises RequestError.
        """
        request = api_messages.encode_replay(receipt, cache_salt)
        with _request_errors(self.address):
            response = self._stub.Replay(
                request, timeout=timeout, metadata=_metadata(self._api_key)
            )
        return api_messages.decode_audit(response)

    def model(self, *, timeout: float | None = None) -> ModelInfo:
        """Returns the base."""
        return self.models(timeout=timeout)[0]

    def models(self, *, timeout: float | None = None) -> list[ModelInfo]:
        """Returns the base, and then each adapter."""
        with _request_errors(self.address):
            response = self._stub.GetModel(
                pb.GetModelRequest(), timeout=timeout, metadata=_metadata(self._api_key)
            )
        return list(map(api_messages.decode_model, [response.model, *response.adapters]))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _administer(self, request: Message, timeout: float | None) -> Any:
        call = getattr(self._admin_stub, method_for(request))
        with _request_errors(self.address):
            return call(request, timeout=timeout, metadata=_metadata(self._admin_key))


class AsyncClient(AsyncAdmin):
    """`Client`, for asyncio. Create it in the event loop that will use it."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: Tls | None = None,
        admin_key: str | None = None,
    ) -> None:
        self.address = address
        self._api_key, self._admin_key = api_key or admin_key, admin_key or api_key
        self._channel = open_async_channel(address, tls, _OPTIONS)
        self._stub = GenerationServiceStub(self._channel)
        self._admin_stub = AdminServiceStub(self._channel)

    async def generate(
        self,
        prompt: Prompt,
        *,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> Completion:
        _require_one_reply(parameters)
        return (await self.generate_many([prompt], timeout=timeout, **parameters))[0]

    async def generate_many(
        self,
        prompts: Sequence[Prompt],
        *,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> list[Completion]:
        request = _request(pb.GenerateRequest, prompts, parameters)
        with _request_errors(self.address):
            response = await self._stub.Generate(
                request, timeout=timeout, metadata=_metadata(self._api_key)
            )
        return list(map(api_messages.decode_completion, response.completions))

    async def stream(
        self,
        prompt: Prompt,
        *,
        timeout: float | None = None,
        **parameters: Unpack[Parameters],
    ) -> AsyncGenerator[Completion, None]:
        request = _request(pb.GenerateStreamRequest, [prompt], parameters)
        call = self._stub.GenerateStream(
            request, timeout=timeout, metadata=_metadata(self._api_key)
        )
        try:
            with _request_errors(self.address):
                async for response in call:
                    yield api_messages.decode_completion(response.completion)
        finally:
            call.cancel()

    async def replay(
        self,
        receipt: str | Mapping[str, Any],
        *,
        cache_salt: str | None = None,
        timeout: float | None = None,
    ) -> Audit:
        request = api_messages.encode_replay(receipt, cache_salt)
        with _request_errors(self.address):
            response = await self._stub.Replay(
                request, timeout=timeout, metadata=_metadata(self._api_key)
            )
        return api_messages.decode_audit(response)

    async def model(self, *, timeout: float | None = None) -> ModelInfo:
        return (await self.models(timeout=timeout))[0]

    async def models(self, *, timeout: float | None = None) -> list[ModelInfo]:
        with _request_errors(self.address):
            response = await self._stub.GetModel(
                pb.GetModelRequest(), timeout=timeout, metadata=_metadata(self._api_key)
            )
        return list(map(api_messages.decode_model, [response.model, *response.adapters]))

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _administer(self, request: Message, timeout: float | None) -> Any:
        call = getattr(self._admin_stub, method_for(request))
        with _request_errors(self.address):
            return await call(request, timeout=timeout, metadata=_metadata(self._admin_key))
