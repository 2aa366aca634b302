"""Bounds the HTTP port's connections, and the time for which each may wait for its client.

uvicorn has no limit on the time to send a request, and its limit on connections refuses /health
too. It also meets a connection only after the TLS handshake. So connections are accepted here.
"""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator
from http import HTTPStatus

import h11
import uvicorn
from starlette.exceptions import HTTPException
from uvicorn.protocols.http.h11_impl import H11Protocol

from gateway.fronts.http import errors
from gateway.fronts.http.encoding import encode
from gateway.memory import queue_is_full

logger = logging.getLogger(__name__)

IDLE_SECONDS = 120  # longer than clients keep a connection, so that they are the ones to close it
_CLOSE_SECONDS = 1.0
_RETRY_SECONDS = 0.1
_MOST_AT_ONCE = 32  # accepted in one turn of the event loop


class Connections:
    """The open connections. Past the limit, the one that has waited longest for its client goes.

    One whose request is being answered is never dropped. Those may not take every place, so that a
    probe, or a refusal, always has one.
    """

    def __init__(self, server: uvicorn.Server, limit: int, send_seconds: float) -> None:
        self.server, self.send_seconds = server, send_seconds
        self.waiting: dict[Connection, None] = {}  # for their clients; the longest first
        self.answering: set[Connection] = set()
        self.most_answering = max(limit - max(limit // 16, 2), 1)
        self.most_with_admins = (self.most_answering + limit) // 2
        self._limit = limit

    async def accept(self, listening: socket.socket) -> None:
        """Runs until it is cancelled."""
        loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
        listening.setblocking(False)
        listening.listen(self.server.config.backlog)
        while True:
            is_readable.clear()
            loop.add_reader(listening.fileno(), is_readable.set)
            try:
                await is_readable.wait()
            finally:
                loop.remove_reader(listening.fileno())
            try:
                # Few enough that each has had its request read before it is the longest waiting.
                for _ in range(min(_MOST_AT_ONCE, self._limit // 16 + 1)):
                    self._admit(listening.accept()[0])
            except (BlockingIOError, ConnectionAbortedError):
                pass
            except OSError as error:
                logger.warning("cannot accept an HTTP connection: %s", error.strerror)
                await asyncio.sleep(_RETRY_SECONDS)

    def _admit(self, accepted: socket.socket) -> None:
        if self.waiting and len(self.waiting) + len(self.answering) >= self._limit:
            cause = str(queue_is_full(f"{self._limit} connections"))
            next(iter(self.waiting)).drop(HTTPStatus.TOO_MANY_REQUESTS, cause)
        accepted.setblocking(False)
        Connection(self, accepted)

    def close(self) -> None:
        """Ends those that uvicorn's shutdown has left, or never met."""
        for connection in [*self.waiting, *self.answering]:
            connection.cut()


class Connection(H11Protocol):
    """uvicorn's protocol, with a deadline whenever it is the client's turn.

    A request finds its connection in its `state`.
    """

    def __init__(self, connections: Connections, accepted: socket.socket) -> None:
        server = connections.server
        super().__init__(server.config, server.server_state, {"connection": self})
        self.describe_error: errors.DescribeError = errors.describe  # its request's route sets it
        self._all = connections
        self._timer: asyncio.TimerHandle | None = None
        self._is_idle = False  # between requests
        self._lost = asyncio.Event()
        self._wait(connections.send_seconds)
        self._opening = asyncio.create_task(self._open(accepted))
        self._opening.add_done_callback(lambda _: None if self.transport else accepted.close())

    @contextlib.contextmanager
    def answering(self, is_admin: bool = False) -> Iterator[None]:
        """Keeps the connection while its request runs, or raises RequestError.

        An administrator has more room, or the requests that a pause keeps could shut out its end.
        """
        most = self._all.most_with_admins if is_admin else self._all.most_answering
        if len(self._all.answering) >= most:
            raise queue_is_full(f"requests on {most} connections")
        self._stop_waiting()
        self._all.answering.add(self)
        try:
            yield
        finally:
            self._all.answering.discard(self)
            self._wait(self._all.send_seconds)  # for the response's end to be read

    async def abort(self) -> None:
        """Ends a response that has begun, so that it can't pass for a whole one."""
        self.cut()
        await self._lost.wait()

    def drop(self, status: HTTPStatus, cause: str) -> None:
        """Closes the connection. A client whose request has no response yet is told why."""
        self._stop_waiting()
        is_unanswered = not self._is_idle and self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE)
        if not self.transport or self.transport.is_closing() or not is_unanswered:
            self.cut()
            return
        body = encode(self.describe_error(HTTPException(status, cause))[1])
        self.transport.write(
            b"HTTP/1.1 %d %b\r\n" % (status, status.phrase.encode())
            + b"content-type: application/json\r\nconnection: close\r\n"
            + b"retry-after: 1\r\n" * (status is HTTPStatus.TOO_MANY_REQUESTS)
            + b"content-length: %d\r\n\r\n%b" % (len(body), body)
        )
        self.transport.close()
        # Closing waits for the client to read, and under TLS to answer.
        self._timer = self.loop.call_later(_CLOSE_SECONDS * (self.scheme != "https"), self.cut)

    def cut(self) -> None:
        self._stop_waiting()
        self._opening.cancel()
        if self.transport:
            self.transport.abort()

    def data_received(self, data: bytes) -> None:
        if self._is_idle:
            self._wait(self._all.send_seconds)
        was_refused_early = self.conn.our_state is h11.DONE
        super().data_received(data)
        if was_refused_early and self.conn.our_state is h11.IDLE:  # the body has ended at last
            self._wait_for_next_request()

    def on_response_complete(self) -> None:
        self.cycle.body = bytearray()  # what a refusal left unread
        self.describe_error = errors.describe
        super().on_response_complete()
        self._wait_for_next_request()

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost.set()
        self._stop_waiting()
        super().connection_lost(exc)

    async def _open(self, accepted: socket.socket) -> None:
        try:
            await self.loop.connect_accepted_socket(lambda: self, accepted, ssl=self.config.ssl)
        except OSError:  # a failed handshake
            self._stop_waiting()

    def _wait_for_next_request(self) -> None:
        is_idle = self.conn.their_state is h11.IDLE and not self.conn.trailing_data[0]
        self._wait(IDLE_SECONDS if is_idle else self._all.send_seconds)
        self._is_idle = is_idle

    def _wait(self, seconds: float) -> None:
        self._stop_waiting()
        if not self._lost.is_set():
            cause = f"the request was not sent within {seconds:g} seconds"
            self._timer = self.loop.call_later(
                seconds, self.drop, HTTPStatus.REQUEST_TIMEOUT, cause
            )
            self._all.waiting[self] = None

    def _stop_waiting(self) -> None:
        self._is_idle = False
        self._all.waiting.pop(self, None)
        if self._timer:
            self._timer.cancel()
