"""The routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from gateway.core import Gateway
from gateway.http import errors
from gateway.http.requests import Translation, translate_chat, translate_completion
from gateway.http.responses import ChatRenderer, CompletionRenderer, Json, Renderer
from gateway.validation.request import ValidRequest
from seedspec.errors import InvalidRequestError, RequestError
from seedspec.rpc import MAX_MESSAGE_BYTES
from seedspec.types import Completion

_EVENT_STREAM = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


def build_app(gateway: Gateway) -> FastAPI:
    app = FastAPI(openapi_url=None)
    for kind in (
        RequestError,
        errors.UnknownModelError,
        HTTPException,
        ClientDisconnect,
        Exception,
    ):
        app.add_exception_handler(kind, errors.respond)
    started = int(time.time())

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await _generate(gateway, request, translate_completion, CompletionRenderer)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await _generate(gateway, request, translate_chat, ChatRenderer)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [await model(gateway.model.name)]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        _check_model(gateway, name)
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "seedspec",
            "max_model_len": gateway.model.context_length,
            "system_fingerprint": gateway.model.fingerprint,
            "fingerprint_parts": gateway.model.fingerprint_parts,
        }

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/ready")
    async def ready() -> Json:
        if not gateway.ready:
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, "a worker that it needs is gone")
        return {"status": "ok"}

    return app


def _check_model(gateway: Gateway, name: str | None) -> None:
    if name is not None and name != gateway.model.name:
        raise errors.UnknownModelError(name, gateway.model.name)


async def _generate(
    gateway: Gateway,
    request: Request,
    translate: Callable[[bytes], Translation],
    renderer: type[Renderer],
) -> Response:
    """All that can be wrong with a request is found before the first byte of its response."""
    asked = await asyncio.to_thread(translate, await _read_body(request))
    _check_model(gateway, asked.body.model)
    try:
        valid = await gateway.validate(asked.prompts, asked.parameters)
    except InvalidRequestError as error:
        raise asked.rename(error) from error
    return _Generation(
        gateway, asked, valid, renderer(valid, gateway.model, gateway.codec.token_bytes)
    )


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_MESSAGE_BYTES:
            message = f"the body is larger than {MAX_MESSAGE_BYTES} bytes"
            raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
    return bytes(body)


class _Generation(Response):
    """Runs the request while it responds, and cancels it as soon as the client leaves."""

    def __init__(
        self, gateway: Gateway, asked: Translation, valid: ValidRequest, renderer: Renderer
    ) -> None:
        super().__init__()
        self._gateway = gateway
        self._asked = asked
        self._valid = valid
        self._renderer = renderer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._gateway.generate(self._valid) as pieces:
            if self._asked.body.stream:
                await _unless_client_leaves(receive, self._stream(pieces, send))
            else:
                await _unless_client_leaves(receive, self._whole(pieces, scope, receive, send))

    async def _whole(
        self, pieces: AsyncIterator[Completion], scope: Scope, receive: Receive, send: Send
    ) -> None:
        try:
            replies = Completion.join_all([piece async for piece in pieces])
            status, body = 200, await asyncio.to_thread(self._renderer.whole, replies)
        except RequestError as error:
            status, body = self._describe(error)
        await Response(_encode(body), status, media_type="application/json")(scope, receive, send)

    async def _stream(self, pieces: AsyncIterator[Completion], send: Send) -> None:
        async def event(data: bytes, more: bool = True) -> None:
            await send(
                {"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": more}
            )

        async def send_chunk(chunk: Json) -> None:
            await event(_encode({**chunk, "usage": None} if with_usage else chunk))

        with_usage = self._asked.body.stream_options.include_usage
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM})
        for opening in self._renderer.opening_chunks():
            await send_chunk(opening)
        try:
            async for piece in pieces:
                if chunk := self._renderer.chunk(piece):
                    await send_chunk(chunk)
        except RequestError as error:  # with no [DONE], so that it can't pass for a whole reply
            await event(_encode(self._describe(error)[1]), more=False)
            return
        if with_usage:
            await event(_encode(self._renderer.usage_chunk()))
        await event(b"[DONE]", more=False)

    def _describe(self, error: RequestError) -> tuple[int, Json]:
        return errors.describe(
            self._asked.rename(error) if isinstance(error, InvalidRequestError) else error
        )


async def _unless_client_leaves(receive: Receive, responding: Coroutine[None, None, None]) -> None:
    async def leaving() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = [asyncio.create_task(responding), asyncio.create_task(leaving())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()


def _encode(value: Json) -> bytes:
    """ASCII, because some clients split events at Unicode's other line breaks too."""
    return json.dumps(value, allow_nan=False, separators=(",", ":")).encode()
