"""`seedspec health`: a container's health check."""

from typing import Annotated, Any

import grpc
import typer
from grpc_health.v1 import health_pb2, health_pb2_grpc

from seedspec.errors import SeedspecError, one_line
from seedspec.tls import Tls
from seedspec.transport.rpc import open_channel
from seedspec_cli import options as opt

_SECONDS = 3.0


def health(
    address: Annotated[str, typer.Argument(help="Any service's gRPC HOST:PORT.")],
    tls_ca: opt.TlsCa = None,
    tls_cert: opt.TlsCert = None,
    tls_key: opt.TlsKey = None,
) -> None:
    """Exit with 0 if a service reports SERVING. The certificate is for a worker with mutual TLS."""
    channel = open_channel(address, Tls(tls_cert, tls_key, tls_ca) if tls_ca else None)
    stub: Any = health_pb2_grpc.HealthStub(channel)  # its type stubs lack the methods
    try:
        with channel:
            reply = stub.Check(health_pb2.HealthCheckRequest(), _SECONDS)
    except grpc.RpcError as error:
        raise SeedspecError(f"{address} does not answer: {one_line(error.details())}") from None
    if reply.status != health_pb2.HealthCheckResponse.SERVING:
        raise SeedspecError(f"{address} is not serving")
