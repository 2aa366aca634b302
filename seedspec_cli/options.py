"""The flags, each declared once. Every flag also reads SEEDSPEC_<FLAG>."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from gateway.config import CPU_CHUNK_TOKENS, GPU_CHUNK_TOKENS
from seedspec import Client, Tls
from seedspec.errors import StartupError
from seedspec.transport.rpc import MAX_MESSAGE_BYTES, join_address
from seedspec.workers import sampling

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_HOST = "127.0.0.1"
DEFAULT_GRPC_PORT = 50051
DEFAULT_HTTP_PORT = 8000
DEFAULT_URL = f"http://{DEFAULT_HOST}:{DEFAULT_HTTP_PORT}"
DEFAULT_DRAFT_PORT = 50052
DEFAULT_VERIFY_PORT = 50053
MAX_DRAFT_TOKENS = 64
VERIFY_GPU_MEMORY_FRACTION = 0.85
DRAFT_GPU_MEMORY_FRACTION = 0.15


def flag(name: str, text: str, *aliases: str, **settings: Any) -> Any:
    names = [name, *aliases]
    variables = ["SEEDSPEC_" + each.upper().replace("-", "_") for each in names]
    return typer.Option(*(f"--{each}" for each in names), envvar=variables, help=text, **settings)


class BackendName(StrEnum):
    auto = "auto"
    native = "native"
    reference = "reference"
    triton = "triton"
    flash = "flash"


class Quantization(StrEnum):
    none = "none"
    int8 = "int8"


class LogStyle(StrEnum):
    text = "text"
    json = "json"


def _check_seconds(value: float) -> float:
    if not 0 <= value <= 86400:
        raise typer.BadParameter(f"{value} is not from 0 to 86400 seconds")
    return value


def _check_device(name: str | None) -> str | None:
    if name is not None and not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", name):
        raise typer.BadParameter(f"{name!r} is not auto, cpu, cuda or cuda:N")
    return name


def _check_fraction(value: float) -> float:
    if not 0 < value <= 1:
        raise typer.BadParameter(f"{value} is not above 0 and at most 1")
    return value


# Addresses.
Host = Annotated[str, flag("host", "The server's address.")]
GrpcPort = Annotated[int, flag("grpc-port", "The gateway's gRPC port.", min=0, max=65535)]
HttpPort = Annotated[int, flag("http-port", "The gateway's HTTP port.", min=0, max=65535)]
Port = Annotated[int, flag("port", "The worker's port. 0 picks a free one.", min=0, max=65535)]
Verifiers = Annotated[
    list[str], flag("verifier", "A verifier's HOST:PORT, or a name for many. Repeatable.")
]
Drafters = Annotated[list[str] | None, flag("drafter", "As --verifier, for drafters.")]

# Models and workers.
Model = Annotated[str, flag("model", "The target model: a hub name or a folder.")]
Draft = Annotated[
    str | None,
    flag(
        "draft",
        "A draft model or MLP speculator (a hub name or a folder), suffix for lookup, or none.",
        show_default="SmolLM2-135M-Instruct for the default model, else none",
    ),
]
DraftModel = Annotated[str, flag("draft", "A hub name, a folder, or suffix.", "model")]
Revision = Annotated[
    str | None,
    flag("revision", "The target's commit, tag or branch on the hub.", show_default="main"),
]
DraftRevision = Annotated[
    str | None, flag("draft-revision", "The same, for the drafter.", show_default="main")
]
# It does not read SEEDSPEC_REVISION, which is the target's in an environment that services share.
DraftModelRevision = Annotated[
    str | None,
    typer.Option(
        "--draft-revision",
        "--revision",
        envvar="SEEDSPEC_DRAFT_REVISION",
        help="Its commit, tag or branch on the hub.",
        show_default="main",
    ),
]
Backend = Annotated[
    BackendName, flag("backend", "auto is the fastest kernels that the device has.")
]
Device = Annotated[
    str,
    flag(
        "device",
        "auto is the first GPU, if there is one.",
        metavar="auto|cpu|cuda:N",
        callback=_check_device,
    ),
]
DraftDevice = Annotated[
    str | None,
    flag("draft-device", "The drafter's.", show_default="--device", callback=_check_device),
]
GpuMemoryFraction = Annotated[
    float,
    flag(
        "gpu-memory-fraction",
        "Of the GPU memory that the weights leave, the KV pool's share.",
        callback=_check_fraction,
    ),
]
Quantize = Annotated[Quantization, flag("quantize", "The target's weights. It changes replies.")]
DraftQuantize = Annotated[
    Quantization,
    flag("draft-quantize", "The drafter's weights. Under the coupled rule it changes only speed."),
]
Threads = Annotated[
    int | None, flag("threads", "A worker's threads.", min=1, max=1024, show_default="the cores")
]
KvCacheTokens = Annotated[
    int | None,
    flag("kv-cache-tokens", "The size of a worker's KV pool.", min=1, show_default="from memory"),
]
NoPrefixCache = Annotated[bool, flag("no-prefix-cache", "Keep no KV for later requests.")]
MaxModelLen = Annotated[
    int | None,
    flag("max-model-len", "The context, in tokens.", min=2, show_default="the model's"),
]

# The gateway.
ServedModelName = Annotated[
    str | None, flag("served-model-name", "The model's public name.", show_default="--model")
]
NumDraftTokens = Annotated[
    str,
    flag(
        "num-draft-tokens",
        "Tokens to draft in a round; auto drafts less under load.",
        metavar="auto|N",
    ),
]
Acceptance = Annotated[
    sampling.Acceptance,
    flag("acceptance", "Under ratio, replies also depend on the drafter and the draft length."),
]
NoOverlap = Annotated[bool, flag("no-overlap", "Never draft and verify at the same time.")]
IgnorePriority = Annotated[bool, flag("ignore-priority", "Give every request the priority 0.")]
MaxBatchSize = Annotated[int, flag("max-batch-size", "Requests that run at once.", min=1)]
PrefillChunkTokens = Annotated[
    int | None,
    flag(
        "prefill-chunk-tokens",
        f"Prompt tokens in one round. By default {CPU_CHUNK_TOKENS} for a verifier on a CPU, and "
        f"{GPU_CHUNK_TOKENS} for one on a GPU.",
        min=1,
    ),
]

# Limits and faults.
MaxQueue = Annotated[int, flag("max-queue", "Replies that may be running or waiting.", min=1)]
MaxRequestBytes = Annotated[
    int, flag("max-request-bytes", "The largest request.", min=1024, max=MAX_MESSAGE_BYTES)
]
MaxUnreadBytes = Annotated[
    int, flag("max-unread-bytes", "How far a client may fall behind its reply.", min=1024)
]
MaxReplyBytes = Annotated[
    int, flag("max-reply-bytes", "The memory for one request's whole replies.", min=1024)
]
MaxInputBytes = Annotated[
    int, flag("max-input-bytes", "The size of all requests in progress together.", min=1024)
]
MaxOutputBytes = Annotated[
    int, flag("max-output-bytes", "The memory for all output that is not yet sent.", min=1024)
]
MaxConnections = Annotated[int, flag("max-connections", "Connections on each port.", min=16)]
SendSeconds = Annotated[
    float,
    flag("send-seconds", "A client's time to send a request.", min=0.1, callback=_check_seconds),
]
ReadSeconds = Annotated[
    float,
    flag(
        "read-seconds",
        "A client's time to read on, once its replies have ended.",
        min=0.1,
        callback=_check_seconds,
    ),
]
WorkerTimeout = Annotated[
    float,
    flag(
        "worker-timeout",
        "Seconds that a worker may ignore a ping.",
        min=0.1,
        callback=_check_seconds,
    ),
]
RoundTimeout = Annotated[
    float,
    flag(
        "round-timeout",
        "Seconds that a round may take. A worker ends if one of its own takes longer.",
        min=0.1,
        callback=_check_seconds,
    ),
]
WorkerWait = Annotated[
    float,
    flag(
        "worker-wait",
        "Seconds that requests wait when no verifier is left.",
        callback=_check_seconds,
    ),
]
DrainSeconds = Annotated[
    float, flag("drain-seconds", "After SIGTERM, the time to finish in.", callback=_check_seconds)
]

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

# Sampling.
Seed = Annotated[int | None, flag("seed", "The seed.", show_default="a fresh one")]
Stop = Annotated[list[str] | None, flag("stop", "End the reply before this text. Repeatable.")]
System = Annotated[str | None, flag("system", "A system message.")]

# Clients that send many requests.
Concurrency = Annotated[int, flag("concurrency", "Requests to send at once.", min=1, max=1024)]
ExtraBody = Annotated[str, flag("extra-body", "More fields for each request, as JSON.")]


def parse_num_draft_tokens(value: str) -> int | None:
    """Returns --num-draft-tokens as a number, or None for "auto"."""
    if value == "auto":
        return None
    if not value.isdecimal() or int(value) > MAX_DRAFT_TOKENS:
        raise StartupError(
            f"--num-draft-tokens must be auto or 0 to {MAX_DRAFT_TOKENS}, not {value!r}"
        )
    return int(value)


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


def draft_for(model: str, draft: str | None) -> str | None:
    """Returns the draft model that --model and --draft come to, if any."""
    if draft is None:
        return DEFAULT_DRAFT if model == DEFAULT_MODEL else None
    return None if draft == "none" else draft
