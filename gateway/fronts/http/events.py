"""A response of server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from starlette.types import Send

from gateway.fronts.http.encoding import encode

KEEP_ALIVE_SECONDS = 15.0  # proxies and clients give up on a response that is silent for long
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class Event(NamedTuple):
    data: dict[str, Any] | bytes  # bytes are sent as they are
    name: str = ""
    is_long: bool = False  # it is encoded in turns, as any event of a long piece is


class EventStream:
    def __init__(self, send: Send) -> None:
        self.has_started = False
        self._send = send
        self._sent_at = 0.0
        self._is_within_event = False

    async def start(self, headers: list[tuple[bytes, bytes]]) -> None:
        self.has_started, self._sent_at = True, time.monotonic()
        start = {"type": "http.response.start", "status": 200, "headers": _HEADERS + headers}
        await self._send(start)

    async def event(self, event: Event) -> None:
        await self._write(_whole(event))

    async def long_event(self, name: str, parts: AsyncIterator[bytes]) -> None:
        self._is_within_event = True
        await self._write(_head(name))
        async for part in parts:
            await self._write(part)
        await self._write(b"\n\n")
        self._is_within_event = False

    async def end(self, event: Event | None) -> None:
        """Ends the response with an event, which may follow one that was cut short."""
        last = _whole(event) if event else b""
        await self._write(b"\n\n" * self._is_within_event + last, more=False)

    async def keep_alive(self) -> None:
        """Sends a comment whenever the stream has been silent, until it is cancelled."""
        while True:
            await asyncio.sleep(self._sent_at + KEEP_ALIVE_SECONDS - time.monotonic())
            if time.monotonic() >= self._sent_at + KEEP_ALIVE_SECONDS:
                self._sent_at = time.monotonic()
                if not self._is_within_event:
                    await self._write(b": keep-alive\n\n")

    async def _write(self, body: bytes, more: bool = True) -> None:
        self._sent_at = time.monotonic()
        await self._send({"type": "http.response.body", "body": body, "more_body": more})


def _head(name: str) -> bytes:
    return b"event: %b\ndata: " % name.encode() if name else b"data: "


def _whole(event: Event) -> bytes:
    data = event.data if isinstance(event.data, bytes) else encode(event.data)
    return b"%b%b\n\n" % (_head(event.name), data)
