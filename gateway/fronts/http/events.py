"""A response of server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterator

from starlette.types import Send

KEEP_ALIVE_SECONDS = 15.0  # proxies and clients give up on a response that is silent for long
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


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

    async def event(self, data: bytes) -> None:
        await self._write(b"data: %b\n\n" % data)

    async def long_event(self, parts: AsyncIterator[bytes]) -> None:
        self._is_within_event = True
        await self._write(b"data: ")
        async for part in parts:
            await self._write(part)
        await self._write(b"\n\n")
        self._is_within_event = False

    async def end(self, data: bytes) -> None:
        """Sends the last event, also after one that was cut short."""
        await self._write(b"\n\n" * self._is_within_event + b"data: %b\n\n" % data, more=False)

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
