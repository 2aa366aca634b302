"""Rounds on open gRPC streams, which cost a third of what a call for each round does."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

import grpc

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")


class RoundStreams(Generic[_Request, _Response]):
    """One worker's streams. Each carries a round at a time, so callers that overlap get their own.

    A stream is reused only after a whole answer: a late one can never pass for the next round's.
    """

    def __init__(self, open_stream: Callable[[], "grpc.aio.StreamStreamCall[Any, Any]"]) -> None:
        self._open_stream = open_stream
        self._idle: list[grpc.aio.StreamStreamCall[Any, Any]] = []

    async def call(self, request: _Request, timeout: float) -> _Response:
        """Sends a round and returns its answer. It raises AioRpcError, as a unary call does."""
        if self._idle and self._idle[-1].done():  # a proxy may end one that has grown old
            self.close()
        stream = self._idle.pop() if self._idle else self._open_stream()
        try:
            async with asyncio.timeout(timeout):
                # If the stream has ended, reading raises its status.
                with contextlib.suppress(asyncio.InvalidStateError):
                    await stream.write(request)
                response = await stream.read()
        except BaseException as error:
            stream.cancel()
            self.close()  # the others went to the same worker
            if isinstance(error, TimeoutError):
                raise _failure(grpc.StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded") from None
            raise
        if response is grpc.aio.EOF:
            raise _failure(grpc.StatusCode.UNAVAILABLE, "the worker ended the stream")
        self._idle.append(stream)
        return cast(_Response, response)

    def close(self) -> None:
        """Ends the idle streams."""
        while self._idle:
            self._idle.pop().cancel()


def _failure(code: grpc.StatusCode, details: str) -> grpc.aio.AioRpcError:
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)
