"""The response to a POST that generates nothing."""

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from gateway.core import Gateway
from gateway.fronts.http.bodies import Body, ClientLeftError
from gateway.fronts.http.encoding import encode_in_parts
from gateway.fronts.http.routes import Query

_CHUNK_BYTES = 64 << 10


class Answer(Response):
    """Checks the key, reads the body within the limits, and answers it on another thread."""

    def __init__(self, gateway: Gateway, request: Request, query: Query) -> None:
        super().__init__()
        self._gateway, self._request, self._query = gateway, request, query

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        admission = self._gateway.admission
        self._gateway.keys.check(self._query.open(self._request))
        with admission.in_progress(), admission.output.share() as share:
            try:
                data = await self._answer()
            except ClientLeftError:
                return
            share.reserve(len(data))
            headers = [(b"content-type", b"application/json")]
            headers.append((b"content-length", b"%d" % len(data)))
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            for start in range(0, len(data), _CHUNK_BYTES):  # each waits for the client to read
                end = start + _CHUNK_BYTES
                chunk = {"body": data[start:end], "more_body": end < len(data)}
                await send({"type": "http.response.body", **chunk})

    async def _answer(self) -> bytes:
        gateway, request = self._gateway, self._request

        def work() -> bytes:  # in parts, between which the event loop can take the GIL
            answer = self._query.answer(gateway.config, catalog, body.parse())
            return b"".join(encode_in_parts(answer))

        with gateway.admission.input.share() as share, Body() as body:
            await body.read(request, gateway.config.requests.max_request_bytes, share)
            with request.state.connection.answering():
                catalog = await gateway.latest_catalog()
                return await gateway.off_loop(work, len(body))
