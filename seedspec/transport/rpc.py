"""gRPC set-up that the three services and their clients share."""

import ipaddress
import re
import socket
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import grpc

from seedspec.errors import StartupError
from seedspec.tls import Tls

Option = tuple[str, int | str]

MAX_MESSAGE_BYTES = 64 << 20
_MESSAGE_LIMITS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
]

CHANNEL_OPTIONS = [
    *_MESSAGE_LIMITS,
    # A restarted service is found within a second, and not after minutes of backoff.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_local(address: str) -> bool:
    """Returns whether a URL or a gRPC address names this machine. A proxy would take that for its
    own machine, so `http_proxy` must not apply.
    """
    host = host_of(address)
    return is_loopback(host) or host in ("0.0.0.0", "::")


def host_of(address: str) -> str:
    """Returns the host in a URL or a gRPC address, or "" if it is malformed."""
    try:
        return urlsplit("//" + re.sub(r"^(\w+:/+|dns:|ipv[46]:)", "", address)).hostname or ""
    except ValueError:
        return ""


def headers_of(
    context: "grpc.ServicerContext | grpc.aio.ServicerContext[Any, Any]",
) -> dict[str, str]:
    """Returns the text metadata of a call that is being served."""
    pairs: Any = context.invocation_metadata() or ()
    return {name: value for name, value in pairs if isinstance(value, str)}


def bind(host: str, port: int) -> socket.socket:
    """Returns a listening socket.

    Raises StartupError with the cause, which gRPC's own error leaves out.
    """
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listening = socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0].lower()
        raise StartupError(f"cannot listen on {join_address(host, port)}: {cause}") from error
    # Connections inherit it. asyncio would not set it for them, and a token would wait for an ACK.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening


def check_port(host: str, port: int) -> None:
    bind(host, port).close()


def keepalive(every_seconds: float, patience_seconds: float) -> list[Option]:
    """Returns the options that make a channel ping its peer.

    A paused process or a cut network leaves a connection open. gRPC's own threads answer pings even
    during a long step, so one that goes unanswered fails the channel's calls.
    """
    patience = round(1000 * patience_seconds)
    return [
        ("grpc.keepalive_time_ms", round(1000 * every_seconds)),
        ("grpc.keepalive_timeout_ms", patience),
        ("grpc.http2.ping_timeout_ms", patience),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def _channel_options(address: str, more_options: Sequence[Option]) -> list[Option]:
    """Returns the usual options, or those given in their place. Of two, gRPC takes the first."""
    direct = [("grpc.enable_http_proxy", 0)] if is_local(address) else []
    return list(dict([*CHANNEL_OPTIONS, *direct, *more_options]).items())


def open_channel(
    address: str, tls: Tls | None, more_options: Sequence[Option] = ()
) -> grpc.Channel:
    options = _channel_options(address, more_options)
    if tls:
        return grpc.secure_channel(address, tls.channel_credentials(), options)
    return grpc.insecure_channel(address, options)


def open_async_channel(
    address: str, tls: Tls | None, more_options: Sequence[Option] = ()
) -> grpc.aio.Channel:
    options = _channel_options(address, more_options)
    if tls:
        return grpc.aio.secure_channel(address, tls.channel_credentials(), options)
    return grpc.aio.insecure_channel(address, options)
