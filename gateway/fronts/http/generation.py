"""The response to a request for completions. It runs the request while the client stays."""

import asyncio
import contextlib
from collections.abc import Callable

import grpc
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from gateway.core import Gateway
from gateway.deadlines import movable_deadline
from gateway.fronts.http import errors
from gateway.fronts.http.connections import Connection
from gateway.fronts.http.encoding import encode, encode_in_parts
from gateway.fronts.http.events import EventStream
from gateway.fronts.http.requests import Translation, rename
from gateway.fronts.http.responses import Json, Renderer
from gateway.memory import Share
from gateway.observing.requests import ID_HEADER, RequestWatch, new_request_id
from gateway.replies.delivery import Delivery, is_long
from gateway.validation.request import DecodedPrompt
from gateway.validation.sizes import check_json_size
from seedspec.errors import InvalidRequestError, RequestError, UnknownModelError
from seedspec.parameters import Parameters
from seedspec.transport.drain import first_of
from seedspec.transport.strict_json import parse_object

_BUFFERED_BYTES = 1 << 20  # a longer response is sent in chunks, with no Content-Length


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
        self._id = request.state.request_id = new_request_id(renderer.id_prefix)
        self._id_header = [(ID_HEADER.encode(), self._id.encode())]
        self._connection: Connection = request.state.connection
        self._body = bytearray()
        self._has_begun_whole = False
        # All that is kept of the parsed body, which may be many times its size.
        self._is_stream = self._with_usage = False
        self._naming: tuple[dict[str, str], int] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway, headers, events = self._gateway, self._request.headers, EventStream(send)
        try:
            with (
                gateway.receive(self._id, self._renderer.operation, headers) as watch,
                gateway.admission.input.share() as share,
            ):
                await self._read_body(share)
                with self._connection.answering():
                    rest = await self._run(watch, events, receive, send)
        except _ClientLeftError:
            return
        except RequestError as error:
            if events.has_started:  # with no [DONE], so that it can't pass for a whole reply
                await events.end(encode(errors.describe(error)[1]))
            elif self._has_begun_whole:
                await self._connection.abort()
            else:
                raise
            return
        finally:
            self._body = bytearray()
        if self._is_stream:
            await events.end(b"[DONE]")
        elif self._has_begun_whole:
            await send({"type": "http.response.body", "body": rest})
        else:
            whole = Response(rest, headers={ID_HEADER: self._id}, media_type="application/json")
            await whole(scope, receive, send)

    async def _read_body(self, share: Share) -> None:
        limit = self._gateway.config.requests.max_request_bytes
        if int(self._request.headers.get("content-length", 0)) > limit:
            raise errors.TooLargeError(limit)
        with contextlib.suppress(ClientDisconnect):
            async with movable_deadline() as deadline:
                share.evict = deadline.expire
                async for chunk in self._request.stream():
                    self._body += chunk
                    if len(self._body) > limit:
                        raise errors.TooLargeError(limit)
                    share.require(len(chunk))
                share.evict = None
            return
        raise _ClientLeftError

    def _decode(self) -> tuple[list[DecodedPrompt], Parameters]:
        text, self._body = bytes(self._body), bytearray()
        check_json_size([text], "body")
        asked = self._translate(parse_object(text, "body"))
        check_model(self._gateway, asked.body.model)
        self._is_stream = asked.body.stream
        self._with_usage = asked.body.stream_options.include_usage
        self._naming = asked.names, len(asked.prompts)
        return asked.prompts, asked.parameters

    async def _run(
        self, watch: RequestWatch, events: EventStream, receive: Receive, send: Send
    ) -> bytes:
        """Runs the request, and sends its response but for the end. Returns a whole one's end."""
        gateway, unsent = self._gateway, bytearray()
        try:
            checking = asyncio.create_task(gateway.validate(watch, self._decode, len(self._body)))
            await first_of(checking, _leaving(receive))  # a grammar's check can take seconds
            valid = checking.result()
            renderer = self._renderer(self._id, valid, gateway.model, gateway.codec.token_bytes)
            async with gateway.generate(watch, valid, not self._is_stream) as delivery:
                if self._is_stream:
                    await events.start(self._id_header)
                    sending = [self._stream(renderer, delivery, events), events.keep_alive()]
                else:
                    sending = [self._send_whole(renderer, delivery, unsent, send)]
                await first_of(*sending, _leaving(receive))
        except InvalidRequestError as error:
            if self._naming:
                raise rename(error, *self._naming) from error
            raise
        return bytes(unsent)

    async def _send_whole(
        self, renderer: Renderer, delivery: Delivery, unsent: bytearray, send: Send
    ) -> None:
        async for part in delivery.in_turns(renderer.whole(await delivery.whole())):
            if not self._has_begun_whole and len(unsent) > _BUFFERED_BYTES:
                self._has_begun_whole = True
                headers = [(b"content-type", b"application/json"), *self._id_header]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            if self._has_begun_whole:
                await send({"type": "http.response.body", "body": bytes(unsent), "more_body": True})
                unsent.clear()
            unsent += part

    async def _stream(self, renderer: Renderer, delivery: Delivery, events: EventStream) -> None:
        usage = {"usage": None} if self._with_usage else {}
        for opening in renderer.opening_chunks():
            await events.event(encode(opening | usage))
        async for piece in delivery.pieces:
            if chunk := renderer.chunk(piece):
                chunk |= usage
                if is_long(piece):
                    await events.long_event(delivery.in_turns(encode_in_parts(chunk)))
                else:
                    await events.event(encode(chunk))
        if self._with_usage:
            await events.event(encode(renderer.usage_chunk()))


async def _leaving(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    raise _ClientLeftError
