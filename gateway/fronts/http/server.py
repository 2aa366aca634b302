"""Runs the HTTP front on the gateway's own event loop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

import uvicorn

from gateway.config import Ports
from gateway.core import Gateway
from gateway.fronts.http.app import build_app
from gateway.fronts.http.connections import IDLE_SECONDS, Connections
from seedspec.transport.drain import Drain
from seedspec.transport.rpc import bind, join_address

_GRACE_SECONDS = 1


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the command's to handle


@contextlib.asynccontextmanager
async def running(
    gateway: Gateway, ports: Ports, max_connections: int, drain: Drain
) -> AsyncIterator[str]:
    """Gives its URL."""
    host, tls = ports.host, ports.tls
    config = uvicorn.Config(
        build_app(gateway),
        ssl_certfile=tls.certificate if tls else None,
        ssl_keyfile=tls.key if tls else None,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=IDLE_SECONDS,
    )
    config.load()
    server = _Server(config)
    connections = Connections(server, max_connections, gateway.config.requests.send_seconds)
    with bind(host, ports.http or 0) as listening, contextlib.closing(connections):
        serving = asyncio.create_task(server.serve(sockets=[]))
        accepting = asyncio.create_task(connections.accept(listening))
        try:
            address = join_address(host, listening.getsockname()[1])
            yield f"https://{address}" if tls else f"http://{address}"
        finally:
            accepting.cancel()
            await asyncio.wait([accepting])
            listening.close()
            config.timeout_graceful_shutdown = max(int(drain.seconds_left), _GRACE_SECONDS)
            server.should_exit = True
            await serving
