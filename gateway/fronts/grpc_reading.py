"""Bounds the time and the memory that gRPC calls take to send their messages.

gRPC reads a unary call's message before its handler starts, with no deadline. So each call is
served as one that streams its requests, which is the same on the wire, and its message is read
here.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from gateway.config import RequestLimits
from gateway.deadlines import Deadline, movable_deadline
from gateway.memory import queue_is_full
from seedspec.errors import InvalidRequestError, RequestError

_PATIENCE_SECONDS = 0.5  # with a call that is still sending, while another waits to
_MOST_WAITING = 1024  # each may have sent a flow-control window, of 64 KiB
_FEWEST_PLACES = 4


class MessageReader(grpc.aio.ServerInterceptor):
    """Reads only so many messages at once, since each may prove to be of the largest size.

    The newest call goes first and the slowest gives way, so stalled calls can't shut others out.
    """

    def __init__(self, limits: RequestLimits) -> None:
        self._seconds = limits.send_seconds
        self._places = max(limits.input_bytes // limits.max_request_bytes, _FEWEST_PLACES)
        self._reading: dict[Deadline, float] = {}  # since when; the oldest first
        self._waiting: dict[Deadline, asyncio.Event] = {}  # the oldest first

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or handler.request_streaming:
            return handler
        behave = handler.unary_unary or handler.unary_stream
        decode = handler.request_deserializer or bytes

        async def serve(_: object, context: grpc.aio.ServicerContext[Any, Any]) -> Any:
            try:
                messages = [await self._read(context)]
            except RequestError as error:
                await context.abort(error.code, str(error))
            return await behave(decode(messages.pop()), context)

        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(serve, None, handler.response_serializer)
        return grpc.stream_unary_rpc_method_handler(serve, None, handler.response_serializer)

    async def _read(self, context: grpc.aio.ServicerContext[Any, Any]) -> bytes:
        cause = f"the request was not sent within {self._seconds:g} seconds"
        async with movable_deadline() as deadline:
            deadline.set(self._seconds, RequestError(grpc.StatusCode.DEADLINE_EXCEEDED, cause))
            async with self._place(deadline):
                message = await context.read()
        if not isinstance(message, bytes):
            raise InvalidRequestError("request", "the call sent no message")
        return message

    @contextlib.asynccontextmanager
    async def _place(self, deadline: Deadline) -> AsyncIterator[None]:
        try:
            if len(self._reading) < self._places:
                self._reading[deadline] = asyncio.get_running_loop().time()
            else:
                await self._wait_for_place(deadline)
            yield
        finally:
            self._waiting.pop(deadline, None)
            if self._reading.pop(deadline, None) is not None and self._waiting:
                newest, has_place = self._waiting.popitem()
                self._reading[newest] = asyncio.get_running_loop().time()
                has_place.set()

    async def _wait_for_place(self, deadline: Deadline) -> None:
        full = queue_is_full(f"{self._places} calls that are still sending")
        if len(self._waiting) >= _MOST_WAITING:
            oldest = next(iter(self._waiting))
            del self._waiting[oldest]
            oldest.expire(full)
        has_place = self._waiting[deadline] = asyncio.Event()
        while not has_place.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE_SECONDS / 4):
                    await has_place.wait()
            for slow, since in self._reading.items():
                if self._waiting and asyncio.get_running_loop().time() - since > _PATIENCE_SECONDS:
                    slow.expire(full)
