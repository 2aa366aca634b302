"""Puts a gateway behind its two ports."""

import logging
import resource
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing

from gateway.config import Ports
from gateway.core import Gateway
from gateway.fronts import grpc_admin
from gateway.fronts.grpc import SERVICE_NAME, GenerationServicer
from gateway.fronts.grpc_reading import MOST_WAITING, MessageReader
from gateway.fronts.http import server as http
from seedspec.transport.drain import Drain, first_of
from seedspec.transport.listeners import ClientLimits, Listener

logger = logging.getLogger(__name__)

_OWN_FILES = 128  # for the workers' links, the grammar helpers, receipts and the event loops
_SPARE_CALLS = 4096  # so that it is the queue that refuses, and probes get in


async def serve(
    gateway: Gateway, ports: Ports, on_ready: Callable[[str, str], None], drain: Drain
) -> None:
    """Runs until it has drained, or is cancelled. Once a verifier answers, `on_ready` gets the
    bound gRPC address and the HTTP front's URL.
    """
    limits = gateway.config.requests
    max_connections = _fit_open_files(limits.max_connections)
    max_calls = limits.max_queue + MOST_WAITING + _SPARE_CALLS
    allowed = ClientLimits(
        limits.max_request_bytes, max_connections, max_calls, limits.send_seconds / 3
    )
    listener = Listener(
        ports.host,
        ports.grpc,
        [SERVICE_NAME, grpc_admin.SERVICE_NAME],
        ports.tls,
        allowed,
        [MessageReader(limits.send_seconds)],
    )
    GenerationServicer(gateway).add_to(listener.server)
    grpc_admin.AdminServicer(gateway).add_to(listener.server)

    async def report_health() -> None:
        await listener.set_serving(gateway.ready)

    async def run(url: str) -> None:
        await gateway.connect()
        await report_health()
        on_ready(listener.address, url)
        await gateway.run(report_health)

    async def end() -> None:
        await drain.requested.wait()
        gateway.drain()
        await report_health()
        await drain.wait_until(lambda: gateway.is_idle)

    async with aclosing(gateway), listener.running(drain), AsyncExitStack() as fronts:
        url = ""
        if ports.http is not None:
            url = await fronts.enter_async_context(
                http.running(gateway, ports, max_connections, drain)
            )
        await first_of(run(url), end())


def _fit_open_files(max_connections: int) -> int:
    """Raises the process's limit on open files, and returns the connections that each port may
    have within it. Neither port can then take the other's descriptors, or the workers'.
    """
    wanted = 2 * max_connections + _OWN_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if 0 <= soft < most:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
    if most < wanted:
        max_connections = max((most - _OWN_FILES) // 2, most // 4)
        logger.warning(
            "the limit of %d open files leaves %d connections for each port", most, max_connections
        )
    return max_connections
