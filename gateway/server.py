"""Puts a gateway behind its two ports."""

from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing

from gateway.config import Ports
from gateway.core import Gateway
from gateway.fronts.grpc import SERVICE_NAME, GenerationServicer
from gateway.fronts.http import server as http
from seedspec.transport.drain import Drain, first_of
from seedspec.transport.listeners import Listener
from seedspec.v1 import generation_pb2_grpc


async def serve(
    gateway: Gateway, ports: Ports, on_ready: Callable[[str, str], None], drain: Drain
) -> None:
    """Runs until it has drained, or is cancelled. Once a verifier answers, `on_ready` gets the
    bound gRPC address and the HTTP front's URL.
    """
    limit = gateway.config.requests.max_request_bytes
    listener = Listener(ports.host, ports.grpc, SERVICE_NAME, ports.tls, limit)
    generation_pb2_grpc.add_GenerationServiceServicer_to_server(
        GenerationServicer(gateway), listener.server
    )

    async def report_health() -> None:
        await listener.set_serving(gateway.ready)

    async def run(url: str) -> None:
        await gateway.connect()
        await report_health()
        on_ready(listener.address, url)
        await gateway.run(report_health)

    async def end() -> None:
        await drain.requested.wait()
        gateway.admission.draining = True
        await report_health()
        await drain.wait_until(lambda: gateway.is_idle)

    async with aclosing(gateway), listener.running(drain), AsyncExitStack() as fronts:
        url = ""
        if ports.http is not None:
            url = await fronts.enter_async_context(http.running(gateway, ports, drain))
        await first_of(run(url), end())
