"""Bounds the time and the memory that gRPC calls take to send their messages.

gRPC reads a unary call's message before its handler starts, with no deadline. So each call is
served as one that streams its requests, which is the same on the wire, and its message is read
here.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import grpc

from gateway.deadlines import Deadline, movable_deadline
from gateway.memory import queue_is_full
from seedspec.errors import InvalidRequestError, RequestError

MOST_WAITING = 2048  # each may have sent a flow-control window, of 64 KiB
_PLACES = 16
_LAST_SECONDS = 5.0  # the least that is left to send in, for a call that waited for its place
_STALL_SECONDS = 1.0


@dataclass(eq=False)
class _Call:
    peer: str
    deadline: Deadline
    has_place: asyncio.Event = field(default_factory=asyncio.Event)


class MessageReader(grpc.aio.ServerInterceptor):
    """Reads only a few messages at once, since each may prove to be of the largest size.

    Stalled calls can't shut others out: whenever all that are being read have taken a second, one
    more is read, the newest whose connection has none stalled. Their deadline bounds how many are.
    """

    def __init__(self, send_seconds: float) -> None:
        self._seconds = send_seconds
        self._reading: dict[_Call, float] = {}  # since when; the oldest first
        self._waiting: dict[_Call, None] = {}  # the oldest first
        self._timer: asyncio.TimerHandle | None = None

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
        loop = asyncio.get_running_loop()
        ends_at = loop.time() + self._seconds
        async with movable_deadline() as deadline:
            deadline.set(self._seconds, queue_is_full("calls that are slow to send their request"))
            async with self._place(_Call(context.peer(), deadline)):
                left = max(ends_at - loop.time(), min(self._seconds, _LAST_SECONDS))
                deadline.set(left, RequestError(grpc.StatusCode.DEADLINE_EXCEEDED, cause))
                message = await context.read()
        if not isinstance(message, bytes):
            raise InvalidRequestError("request", "the call sent no message")
        return message

    @contextlib.asynccontextmanager
    async def _place(self, call: _Call) -> AsyncIterator[None]:
        if len(self._waiting) >= MOST_WAITING:
            self._refuse_oldest()
        self._waiting[call] = None
        try:
            self._give_places()
            await call.has_place.wait()
            yield
        finally:
            self._waiting.pop(call, None)
            self._reading.pop(call, None)
            self._give_places()

    def _refuse_oldest(self) -> None:
        # In the caller's frame, `oldest` would chain each refused call's traceback to the next.
        oldest = next(iter(self._waiting))
        del self._waiting[oldest]
        held = f"{MOST_WAITING} calls that are yet to send their request"
        oldest.deadline.expire(queue_is_full(held))

    def _give_places(self) -> None:
        loop = asyncio.get_running_loop()
        if self._timer:
            self._timer.cancel()
        while self._waiting:
            call = next(reversed(self._waiting))
            if len(self._reading) >= _PLACES:
                all_stalled_at = next(reversed(self._reading.values())) + _STALL_SECONDS
                if loop.time() < all_stalled_at:
                    self._timer = loop.call_at(all_stalled_at, self._give_places)
                    return
                stalled = {it.peer for it in self._reading}
                call = next((it for it in reversed(self._waiting) if it.peer not in stalled), call)
            del self._waiting[call]
            self._reading[call] = loop.time()
            call.has_place.set()
