"""Reads a request's body within the gateway's limits."""

import contextlib

import grpc
from fastapi import Request
from starlette.requests import ClientDisconnect

from gateway.deadlines import movable_deadline
from gateway.fronts.http.errors import TooLargeError
from gateway.fronts.http.routes import Json
from gateway.memory import Share
from gateway.validation.sizes import check_json_size
from seedspec.errors import RequestError
from seedspec.transport.strict_json import parse_object


class ClientLeftError(RequestError):
    def __init__(self) -> None:
        super().__init__(grpc.StatusCode.CANCELLED, "the client left")


class Body:
    """A body's bytes, which are let go once they are parsed, or at the end of its `with`."""

    def __init__(self) -> None:
        self._data = bytearray()

    def __enter__(self) -> "Body":
        return self

    def __exit__(self, *_: object) -> None:
        self._data = bytearray()

    def __len__(self) -> int:
        return len(self._data)

    async def read(self, request: Request, limit: int, share: Share) -> None:
        if int(request.headers.get("content-length", 0)) > limit:
            raise TooLargeError(limit)
        with contextlib.suppress(ClientDisconnect):
            async with movable_deadline() as deadline:
                share.evict = deadline.expire
                async for chunk in request.stream():
                    self._data += chunk
                    if len(self._data) > limit:
                        raise TooLargeError(limit)
                    share.require(len(chunk))
                share.evict = None
            return
        raise ClientLeftError

    def parse(self) -> Json:
        text, self._data = bytes(self._data), bytearray()
        check_json_size([text], "body")
        return parse_object(text, "body")
