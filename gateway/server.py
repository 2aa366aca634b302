"""Puts a gateway behind its port."""

from collections.abc import Callable
from contextlib import aclosing

from gateway.core import Gateway
from gateway.grpc_front import SERVICE_NAME, GenerationServicer
from seedspec.rpc import Listener
from seedspec.v1 import generation_pb2_grpc


async def serve(gateway: Gateway, host: str, port: int, on_ready: Callable[[str], None]) -> None:
    """Runs until it is cancelled. `on_ready` gets the bound address once a verifier answers."""
    listener = Listener(host, port, SERVICE_NAME)
    generation_pb2_grpc.add_GenerationServiceServicer_to_server(
        GenerationServicer(gateway), listener.server
    )

    async def report_health() -> None:
        await listener.set_serving(gateway.ready)

    async with aclosing(gateway), listener.running():
        await gateway.connect()
        await report_health()
        on_ready(listener.address)
        await gateway.run(report_health)
