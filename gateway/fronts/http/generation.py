"""The response of a route that generates. It runs the request while the client stays."""

import asyncio
import uuid
from collections.abc import Callable, Iterable

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from gateway.core import Gateway
from gateway.fronts.http.bodies import Body, ClientLeftError
from gateway.fronts.http.connections import Connection
from gateway.fronts.http.encoding import encode_in_parts
from gateway.fronts.http.events import Event, EventStream
from gateway.fronts.http.routes import Accepted, Renderer, Route, renamed
from gateway.observing.requests import RequestWatch
from gateway.replies.delivery import Delivery, is_long
from gateway.validation.request import DecodedPrompt, ValidRequest
from seedspec.errors import InvalidRequestError, RequestError
from seedspec.parameters import Parameters
from seedspec.transport.drain import first_of

_BUFFERED_BYTES = 1 << 20  # a longer response is sent in chunks, with no Content-Length


class Generation(Response):
    """Answers one request, in its route's dialect.

    All that can be wrong with a request is found before the first byte of its response.
    """

    _make_renderer: Callable[[Accepted], Renderer]
    _renderer: Renderer

    def __init__(self, gateway: Gateway, request: Request, route: Route) -> None:
        super().__init__()
        self._gateway, self._request, self._route = gateway, request, route
        self._identify(uuid.uuid4().hex)
        self._connection: Connection = request.state.connection
        self._body = Body()
        self._is_stream = self._has_begun_whole = False
        self._name_field: Callable[[str], str] | None = None
        self._last_event: Event | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway, request, events = self._gateway, self._request, EventStream(send)
        try:
            with (
                gateway.receive(
                    self._id, self._route.operation, self._route.open(request)
                ) as watch,
                gateway.admission.input.share() as share,
                self._body,
            ):
                await self._body.read(request, gateway.config.requests.max_request_bytes, share)
                with self._connection.answering():
                    rest = await self._run(watch, events, receive, send)
        except ClientLeftError:
            return
        except RequestError as error:
            if events.has_started:
                await events.end(self._renderer.failure_event(error))
            elif self._has_begun_whole:
                await self._connection.abort()
            else:
                raise
            return
        if self._is_stream:
            await events.end(self._last_event)
        elif self._has_begun_whole:
            await send({"type": "http.response.body", "body": rest})
        else:
            whole = Response(rest, headers=self._id_headers, media_type="application/json")
            await whole(scope, receive, send)

    def _identify(self, name: str) -> None:
        self._id = self._route.id_prefix + name
        self._id_headers = dict.fromkeys(self._route.id_headers, self._id)
        self._request.state.id_headers = self._id_headers  # for an error's response

    @property
    def _raw_id_headers(self) -> list[tuple[bytes, bytes]]:
        return [(name.encode(), value.encode()) for name, value in self._id_headers.items()]

    def _decode(self) -> tuple[list[DecodedPrompt], Parameters]:
        asked = self._route.translate(self._body.parse())
        if asked.request_id:
            self._identify(asked.request_id)
        self._is_stream, self._make_renderer = asked.is_stream, asked.make_renderer
        self._name_field = asked.name_field
        return asked.prompts, {**asked.parameters, "model": asked.model}

    async def _validate(self, watch: RequestWatch, receive: Receive) -> ValidRequest:
        checking = asyncio.create_task(self._gateway.validate(watch, self._decode, len(self._body)))
        try:
            await first_of(checking, _leaving(receive))  # a grammar's check can take seconds
        finally:  # the body may have named the request
            watch.identify(self._id)
        return checking.result()

    async def _run(
        self, watch: RequestWatch, events: EventStream, receive: Receive, send: Send
    ) -> bytes:
        """Runs the request, and sends its response but for the end. Returns a whole one's end."""
        gateway, unsent = self._gateway, bytearray()
        try:
            valid = await self._validate(watch, receive)
            accepted = Accepted(self._id, valid, valid.policy.model, valid.policy.codec)
            self._renderer = self._make_renderer(accepted)
            await self._renderer.prepare(gateway)
            async with gateway.generate(watch, valid, not self._is_stream) as delivery:
                if self._is_stream:
                    await events.start(self._raw_id_headers)
                    sending = [self._stream(delivery, events), events.keep_alive()]
                else:
                    sending = [self._send_whole(delivery, unsent, send)]
                await first_of(*sending, _leaving(receive))
        except InvalidRequestError as error:
            if self._name_field:
                raise renamed(error, self._name_field) from error
            raise
        return bytes(unsent)

    async def _send_whole(self, delivery: Delivery, unsent: bytearray, send: Send) -> None:
        async for part in delivery.in_turns(self._renderer.whole(await delivery.whole())):
            if not self._has_begun_whole and len(unsent) > _BUFFERED_BYTES:
                self._has_begun_whole = True
                headers = [(b"content-type", b"application/json"), *self._raw_id_headers]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            if self._has_begun_whole:
                await send({"type": "http.response.body", "body": bytes(unsent), "more_body": True})
                unsent.clear()
            unsent += part

    async def _stream(self, delivery: Delivery, events: EventStream) -> None:
        async def send_all(some: Iterable[Event], are_long: bool = False) -> None:
            for event in some:
                if are_long or event.is_long:
                    parts = delivery.in_turns(encode_in_parts(event.data))
                    await events.long_event(event.name, parts)
                    await asyncio.sleep(0)  # a long piece may be many events, each of one turn
                else:
                    await events.event(event)

        await send_all(self._renderer.opening_events())
        async for piece in delivery.pieces:
            await send_all(self._renderer.piece_events(piece), is_long(piece))
        closing = list(self._renderer.closing_events())
        if not closing[-1].is_long:  # it waits until the request has been logged and counted
            self._last_event = closing.pop()
        await send_all(closing)


async def _leaving(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    raise ClientLeftError
