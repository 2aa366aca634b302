"""The flags, each declared once. Every flag also reads SEEDSPEC_<FLAG>.

These are the ones that servers and clients share. The modules beside it have the servers' own.
"""

from collections.abc import Callable
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from seedspec import Client, Tls
from seedspec.errors import StartupError
from seedspec.transport.rpc import join_address

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_HOST = "127.0.0.1"
DEFAULT_GRPC_PORT = 50051
DEFAULT_HTTP_PORT = 8000
DEFAULT_URL = f"http://{DEFAULT_HOST}:{DEFAULT_HTTP_PORT}"
DEFAULT_DRAFT_PORT = 50052
DEFAULT_VERIFY_PORT = 50053


def flag(name: str, text: str, *aliases: str, **settings: Any) -> Any:
    names = [name, *aliases]
    variables = ["SEEDSPEC_" + each.upper().replace("-", "_") for each in names]
    return typer.Option(*(f"--{each}" for each in names), envvar=variables, help=text, **settings)


def flags_under(heading: str) -> Callable[..., Any]:
    """Returns a `flag` whose flags --help lists under the heading."""
    return partial(flag, rich_help_panel=heading)


class LogStyle(StrEnum):
    text = "text"
    json = "json"


# Addresses.
Host = Annotated[str, flag("host", "The server's address.")]
GrpcPort = Annotated[int, flag("grpc-port", "The gateway's gRPC port.", min=0, max=65535)]
HttpPort = Annotated[int, flag("http-port", "The gateway's HTTP port.", min=0, max=65535)]
Port = Annotated[int, flag("port", "The worker's port. 0 picks a free one.", min=0, max=65535)]
Verifiers = Annotated[
    list[str], flag("verifier", "A verifier's HOST:PORT, or a name for many. Repeatable.")
]
Drafters = Annotated[list[str] | None, flag("drafter", "As --verifier, for drafters.")]

# Security.
ApiKeys = Annotated[list[str] | None, flag("api-key", "A key that clients may use. Repeatable.")]
ApiKey = Annotated[str | None, flag("api-key", "The key to send.")]
TlsCert = Annotated[Path | None, flag("tls-cert", "A PEM certificate chain, for TLS.")]
TlsKey = Annotated[Path | None, flag("tls-key", "Its private key.")]
TlsCa = Annotated[Path | None, flag("tls-ca", "Use TLS, and trust these PEM certificates.")]
WorkerCert = Annotated[
    Path | None, flag("worker-cert", "This end's certificate, for mutual TLS to workers.")
]
WorkerKey = Annotated[Path | None, flag("worker-key", "Its private key.")]
WorkerCa = Annotated[Path | None, flag("worker-ca", "Who must have signed the other end's.")]

# Logs.
LogFormat = Annotated[LogStyle, flag("log-format", "Of the lines on standard error.")]
NoRequestLog = Annotated[bool, flag("no-request-log", "Log no line for each request.")]
RecordPrompts = Annotated[bool, flag("record-prompts", "Put prompts in logs and traces.")]
Receipts = Annotated[Path | None, flag("receipts", "Append each reply's receipt to this file.")]


# What a client asks for. It does not read SEEDSPEC_MODEL, which is what a server loads.
def model_flag(text: str) -> Any:
    names = ("--model", "--adapter")
    return typer.Option(*names, envvar="SEEDSPEC_ADAPTER", help=text, show_default="the base")


AskedModel = Annotated[str | None, model_flag("The name of an adapter that the server has.")]

# Sampling.
Seed = Annotated[int | None, flag("seed", "The seed.", show_default="a fresh one")]
Stop = Annotated[list[str] | None, flag("stop", "End the reply before this text. Repeatable.")]
SeedScope = Annotated[
    Literal["request", "prompt"] | None,
    flag("seed-scope", "prompt derives a seed for each prompt.", show_default="the server's"),
]
ReasoningEffort = Annotated[
    str | None,
    flag(
        "reasoning-effort",
        "How much a chat's model thinks, if its template has a switch.",
        metavar="none|low|medium|high",
    ),
]
System = Annotated[str | None, flag("system", "A system message.")]

# Clients that send many requests.
Concurrency = Annotated[int, flag("concurrency", "Requests to send at once.", min=1, max=1024)]
ExtraBody = Annotated[str, flag("extra-body", "More fields for each request, as JSON.")]


def front_tls(certificate: Path | None, key: Path | None) -> Tls | None:
    return Tls(certificate, key) if certificate or key else None


def worker_tls(certificate: Path | None, key: Path | None, authority: Path | None) -> Tls | None:
    if not (certificate or key or authority):
        return None
    if not (certificate and key and authority):
        raise StartupError("mutual TLS needs all of --worker-cert, --worker-key and --worker-ca")
    return Tls(certificate, key, authority)


def connect(host: str, port: int, api_key: str | None, authority: Path | None) -> Client:
    tls = Tls(authority=authority) if authority else None
    return Client(join_address(host, port), api_key=api_key, tls=tls)
