"""The response to a request for completions. It runs the request while the client stays."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable

import grpc
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from gateway.core import Gateway
from gateway.fronts.http import errors
from gateway.fronts.http.requests import Translation
from gateway.fronts.http.responses import Json, Renderer
from gateway.observing.requests import RequestWatch
from seedspec.errors import InvalidRequestError, RequestError, UnknownModelError
from seedspec.transport.drain import first_of
from seedspec.transport.strict_json import parse_object
from seedspec.types import Completion

_EVENT_STREAM = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


def check_model(gateway: Gateway, name: str | None) -> None:
    if name is not None and name != gateway.model.name:
        raise UnknownModelError(name, gateway.model.name)


class _ClientLeftError(RequestError):
    def __init__(self) -> None:
        super().__init__(grpc.StatusCode.CANCELLED, "the client left")


class Generation(Response):
    """Answers one request to either generation route.

    All that can be wrong with a request is found before the first byte of its response.
    """

    def __init__(
        self,
        gateway: Gateway,
        request: Request,
        translate: Callable[[Json], Translation],
        renderer: type[Renderer],
    ) -> None:
        super().__init__()
        self._gateway, self._request = gateway, request
        self._translate, self._renderer = translate, renderer
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._gateway.receive(self._request.headers) as watch:
                raw = await self._read_body()
                asked = await asyncio.to_thread(lambda: self._translate(parse_object(raw, "body")))
                check_model(self._gateway, asked.body.model)
                try:
                    await self._run(watch, asked, scope, receive, send)
                except InvalidRequestError as error:
                    raise asked.rename(error) from error
        except _ClientLeftError:
            return
        except RequestError as error:
            if not self._is_streaming:
                raise
            # With no [DONE], so that it can't pass for a whole reply.
            await _event(send, _encode(errors.describe(error)[1]), more=False)

    async def _read_body(self) -> bytes:
        limit, body = self._gateway.config.requests.max_request_bytes, bytearray()
        with contextlib.suppress(ClientDisconnect):
            async for chunk in self._request.stream():
                body += chunk
                if len(body) > limit:
                    raise errors.TooLargeError(limit)
            return bytes(body)
        raise _ClientLeftError

    async def _run(
        self, watch: RequestWatch, asked: Translation, scope: Scope, receive: Receive, send: Send
    ) -> None:
        gateway, replies = self._gateway, []
        valid = await gateway.validate(watch, asked.prompts, asked.parameters)
        renderer = self._renderer(valid, gateway.model, gateway.codec.token_bytes)

        async def respond(pieces: AsyncIterator[Completion]) -> None:
            if asked.body.stream:
                await self._stream(renderer, pieces, asked.body.stream_options.include_usage, send)
            else:
                replies.extend(Completion.join_all([piece async for piece in pieces]))

        async with gateway.generate(watch, valid) as pieces:
            await first_of(respond(pieces), _leaving(receive))
        if self._is_streaming:
            await _event(send, b"[DONE]", more=False)
        else:
            body = await asyncio.to_thread(lambda: _encode(renderer.whole(replies)))
            await Response(body, media_type="application/json")(scope, receive, send)

    async def _stream(
        self, renderer: Renderer, pieces: AsyncIterator[Completion], with_usage: bool, send: Send
    ) -> None:
        async def send_chunk(chunk: Json) -> None:
            await _event(send, _encode({**chunk, "usage": None} if with_usage else chunk))

        self._is_streaming = True
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM})
        for opening in renderer.opening_chunks():
            await send_chunk(opening)
        async for piece in pieces:
            if chunk := renderer.chunk(piece):
                await send_chunk(chunk)
        if with_usage:
            await _event(send, _encode(renderer.usage_chunk()))


async def _leaving(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    raise _ClientLeftError


async def _event(send: Send, data: bytes, more: bool = True) -> None:
    await send({"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": more})


def _encode(value: Json) -> bytes:
    """Returns a value as JSON, in ASCII: some clients split events at Unicode's other line breaks
    too.
    """
    return json.dumps(value, allow_nan=False, separators=(",", ":")).encode()
