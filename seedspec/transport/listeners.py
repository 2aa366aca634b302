"""A gRPC server's port, with health and reflection. Add its services to `server`, then run it."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from seedspec.errors import StartupError
from seedspec.tls import Tls
from seedspec.transport.drain import Drain
from seedspec.transport.rpc import MAX_MESSAGE_BYTES, Option, check_port, join_address, keepalive

_GRACE_SECONDS = 0.2  # for the last statuses to leave
_PINGS = keepalive(60, 20)  # or the streams of a host that vanished would keep their threads
_STATUSES = {
    True: health_pb2.HealthCheckResponse.SERVING,
    False: health_pb2.HealthCheckResponse.NOT_SERVING,
}


@dataclass(frozen=True)
class ClientLimits:
    """What a public port allows its clients."""

    max_request_bytes: int
    max_connections: int
    max_calls: int  # on one connection, whose client then holds further ones back; and on all
    handshake_seconds: float  # gRPC refuses the newest connection, so a mute one must soon go

    def options(self) -> list[Option]:
        return [
            *_options(self.max_request_bytes, max_response_bytes=-1),  # the gateway bounds those
            # Closing idle connections instead would race with their clients' next calls.
            *keepalive(30, 20),
            ("grpc.max_allowed_incoming_connections", self.max_connections),
            ("grpc.max_concurrent_streams", self.max_calls),
            # Calls that the event loop has yet to take. Past these, gRPC cancels some at random.
            ("grpc.server.max_pending_requests", self.max_calls // 2),
            ("grpc.server.max_pending_requests_hard_limit", self.max_calls // 2),
            ("grpc.server_max_unrequested_time_in_server", 300),  # seconds, and then the same
            ("grpc.server_handshake_timeout_ms", round(1000 * self.handshake_seconds)),
            # Or a call could send megabytes before its handler asks for any.
            ("grpc.http2.bdp_probe", 0),
        ]


class Listener:
    """A gRPC server whose handlers are coroutines."""

    def __init__(
        self,
        host: str,
        port: int,
        service_names: Sequence[str],
        tls: Tls | None,
        limits: ClientLimits,
        interceptors: Sequence[grpc.aio.ServerInterceptor],
    ) -> None:
        check_port(host, port)
        self.server = grpc.aio.server(
            interceptors=interceptors,
            options=limits.options(),
            maximum_concurrent_rpcs=limits.max_calls,
        )
        self.address = _listen(self.server, host, port, service_names, tls)
        self._service_names = service_names
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)

    async def set_serving(self, serving: bool) -> None:
        for name in ("", *self._service_names):
            await self._health.set(name, _STATUSES[serving])

    @asynccontextmanager
    async def running(self, drain: Drain) -> AsyncIterator[None]:
        """Answers calls, and reports NOT_SERVING until `set_serving` says otherwise."""
        await self.set_serving(False)
        await self.server.start()
        try:
            yield
        finally:
            await self.server.stop(max(drain.seconds_left, _GRACE_SECONDS))


class ThreadedListener:
    """A gRPC server whose handlers run on `threads`."""

    def __init__(
        self,
        host: str,
        port: int,
        service_names: Sequence[str],
        tls: Tls | None,
        threads: ThreadPoolExecutor,
    ) -> None:
        check_port(host, port)
        self.server = grpc.server(
            threads, options=[*_options(MAX_MESSAGE_BYTES, MAX_MESSAGE_BYTES), *_PINGS]
        )
        self.address = _listen(self.server, host, port, service_names, tls)
        self._service_names = service_names
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)

    def set_serving(self, serving: bool) -> None:
        for name in ("", *self._service_names):
            self._health.set(name, _STATUSES[serving])

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Answers calls, and reports SERVING. Leaving it ends the streams that are still open."""
        self.set_serving(True)
        self.server.start()
        try:
            yield
        finally:
            # gRPC's event is set only when every handler has returned, which a step may delay.
            await asyncio.to_thread(self.server.stop(_GRACE_SECONDS).wait, 5 * _GRACE_SECONDS)


def _options(max_request_bytes: int, max_response_bytes: int) -> list[Option]:
    return [
        ("grpc.max_receive_message_length", max_request_bytes),
        ("grpc.max_send_message_length", max_response_bytes),
        ("grpc.so_reuseport", 0),  # or a second server would share the port silently
        # A long prefill is silent, and a client's keepalive pings must not end it.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),
        ("grpc.http2.max_ping_strikes", 0),
    ]


def _listen(
    server: grpc.Server | grpc.aio.Server,
    host: str,
    port: int,
    service_names: Sequence[str],
    tls: Tls | None,
) -> str:
    """Binds the port, turns reflection on, and returns the address."""
    try:
        if tls:
            bound = server.add_secure_port(join_address(host, port), tls.server_credentials())
        else:
            bound = server.add_insecure_port(join_address(host, port))
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {join_address(host, port)}") from error
    names = [*service_names, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    return join_address(host, bound)
