"""The commands that run servers. Each imports its service late, so the rest start quickly."""

import asyncio
import contextlib
import gc
import logging
import shutil
import signal
from collections.abc import Callable, Coroutine

import typer

from gateway.config import BatchLimits, DraftSettings, GatewayConfig, Ports
from seedspec.rpc import bind
from seedspec.sampling import Acceptance
from seedspec_cli import options as opt
from seedspec_cli.launcher import Launcher

logger = logging.getLogger(__name__)

_OUR_PACKAGES = ("draft_service", "gateway", "seedspec_cli", "seedspec_engine", "verify_service")


def serve(
    model: opt.Model = opt.DEFAULT_MODEL,
    draft: opt.Draft = None,
    num_draft_tokens: opt.NumDraftTokens = "auto",
    acceptance: opt.Acceptance = Acceptance.coupled,
    no_overlap: opt.NoOverlap = False,
    quantize: opt.Quantize = opt.Quantization.none,
    draft_quantize: opt.DraftQuantize = opt.Quantization.int8,
    host: opt.Host = opt.DEFAULT_HOST,
    grpc_port: opt.GrpcPort = opt.DEFAULT_GRPC_PORT,
    http_port: opt.HttpPort = opt.DEFAULT_HTTP_PORT,
    served_model_name: opt.ServedModelName = None,
    chat_template: opt.ChatTemplate = None,
    backend: opt.Backend = opt.BackendName.auto,
    device: opt.Device = "auto",
    draft_device: opt.DraftDevice = None,
    gpu_memory_fraction: opt.GpuMemoryFraction = opt.VERIFY_GPU_MEMORY_FRACTION,
    threads: opt.Threads = None,
    kv_cache_tokens: opt.KvCacheTokens = None,
    no_prefix_cache: opt.NoPrefixCache = False,
    max_model_len: opt.MaxModelLen = None,
    max_batch_size: opt.MaxBatchSize = BatchLimits.max_batch_size,
    prefill_chunk_tokens: opt.PrefillChunkTokens = BatchLimits.prefill_chunk_tokens,
) -> None:
    """Run the gateway, the draft service and the verifier as three child processes."""
    _set_up("serve", host, grpc_port, http_port)
    # These fail now, and not after the models load.
    draft = opt.draft_for(model, draft)
    settings = DraftSettings(opt.parse_num_draft_tokens(num_draft_tokens), acceptance=acceptance)
    settings.check(has_drafter=draft is not None)
    opt.read_chat_template(chat_template)
    for number in (signal.SIGINT, signal.SIGTERM):  # a script's `&` leaves SIGINT ignored
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), Launcher() as launcher:
        worker = {
            "port": 0,
            "backend": backend,
            "threads": threads,
            "kv_cache_tokens": kv_cache_tokens,
            "no_prefix_cache": no_prefix_cache,
        }
        drafter = None
        if draft:
            drafter = launcher.start(
                "draft",
                draft=draft,
                draft_quantize=draft_quantize,
                device=draft_device or device,
                **worker,
            )
            if _may_use_gpu(device):  # the verifier sizes its pool from what the drafter leaves
                launcher.address_of(drafter)
        verifier = launcher.start(
            "verify",
            model=model,
            max_model_len=max_model_len,
            quantize=quantize,
            device=device,
            gpu_memory_fraction=gpu_memory_fraction,
            **worker,
        )
        front = launcher.start(
            "gateway",
            model=model,
            verifier=launcher.address_of(verifier),
            drafter=launcher.address_of(drafter) if drafter else None,
            num_draft_tokens=num_draft_tokens,
            acceptance=acceptance,
            no_overlap=no_overlap,
            host=host,
            grpc_port=grpc_port,
            http_port=http_port,
            served_model_name=served_model_name,
            chat_template=chat_template,
            max_batch_size=max_batch_size,
            prefill_chunk_tokens=prefill_chunk_tokens,
        )
        logger.info(
            "ready on %s (gRPC) and %s; Ctrl-C stops", launcher.address_of(front), front.url
        )
        launcher.watch()


def gateway(
    context: typer.Context,
    verifier: opt.Verifiers,
    drafter: opt.Drafters = None,
    model: opt.Model = opt.DEFAULT_MODEL,
    num_draft_tokens: opt.NumDraftTokens = "auto",
    acceptance: opt.Acceptance = Acceptance.coupled,
    no_overlap: opt.NoOverlap = False,
    host: opt.Host = opt.DEFAULT_HOST,
    grpc_port: opt.GrpcPort = opt.DEFAULT_GRPC_PORT,
    http_port: opt.HttpPort = opt.DEFAULT_HTTP_PORT,
    served_model_name: opt.ServedModelName = None,
    chat_template: opt.ChatTemplate = None,
    max_batch_size: opt.MaxBatchSize = BatchLimits.max_batch_size,
    prefill_chunk_tokens: opt.PrefillChunkTokens = BatchLimits.prefill_chunk_tokens,
) -> None:
    """Run the gateway. It reads the model's tokenizer, and not its weights."""
    _set_up("gateway", host, grpc_port, http_port)
    from gateway import server
    from gateway.core import Gateway
    from gateway.text.codec import TextCodec
    from seedspec.model_files import ModelFiles

    config = GatewayConfig(
        model=model,
        verifiers=verifier,
        drafters=drafter or (),
        served_model_name=served_model_name,
        batch=BatchLimits(max_batch_size, prefill_chunk_tokens),
        draft=DraftSettings(
            opt.parse_num_draft_tokens(num_draft_tokens),
            overlap=not no_overlap,
            acceptance=acceptance,
        ),
    )
    codec = TextCodec(ModelFiles.locate(model), opt.read_chat_template(chat_template))
    ports = Ports(host, grpc_port, http_port)
    _run(context, lambda on_ready: server.serve(Gateway(config, codec), ports, on_ready))


def draft(
    context: typer.Context,
    draft: opt.DraftModel = opt.DEFAULT_DRAFT,
    draft_quantize: opt.DraftQuantize = opt.Quantization.int8,
    host: opt.Host = opt.DEFAULT_HOST,
    port: opt.Port = opt.DEFAULT_DRAFT_PORT,
    backend: opt.Backend = opt.BackendName.auto,
    device: opt.Device = "auto",
    gpu_memory_fraction: opt.GpuMemoryFraction = opt.DRAFT_GPU_MEMORY_FRACTION,
    threads: opt.Threads = None,
    kv_cache_tokens: opt.KvCacheTokens = None,
    no_prefix_cache: opt.NoPrefixCache = False,
    max_model_len: opt.MaxModelLen = None,
) -> None:
    """Run a draft service."""
    _set_up("draft", host, port)
    from draft_service import server
    from seedspec_engine.loading import EngineConfig

    config = EngineConfig(
        draft,
        backend,
        threads,
        kv_cache_tokens,
        max_model_len,
        draft_quantize,
        not no_prefix_cache,
        device=device,
        gpu_memory_fraction=gpu_memory_fraction,
    )
    engine = server.load(config)
    _run(context, lambda on_ready: server.serve(engine, host, port, on_ready))


def verify(
    context: typer.Context,
    model: opt.Model = opt.DEFAULT_MODEL,
    quantize: opt.Quantize = opt.Quantization.none,
    host: opt.Host = opt.DEFAULT_HOST,
    port: opt.Port = opt.DEFAULT_VERIFY_PORT,
    backend: opt.Backend = opt.BackendName.auto,
    device: opt.Device = "auto",
    gpu_memory_fraction: opt.GpuMemoryFraction = opt.VERIFY_GPU_MEMORY_FRACTION,
    threads: opt.Threads = None,
    kv_cache_tokens: opt.KvCacheTokens = None,
    no_prefix_cache: opt.NoPrefixCache = False,
    max_model_len: opt.MaxModelLen = None,
) -> None:
    """Run a verifier."""
    _set_up("verify", host, port)
    from seedspec_engine.loading import EngineConfig, load_engine
    from verify_service import server

    config = EngineConfig(
        model,
        backend,
        threads,
        kv_cache_tokens,
        max_model_len,
        quantize,
        not no_prefix_cache,
        device=device,
        gpu_memory_fraction=gpu_memory_fraction,
    )
    engine = load_engine(config, server.KV_MEMORY_SHARE)
    _run(context, lambda on_ready: server.serve(engine, host, port, on_ready))


def _may_use_gpu(device: str) -> bool:
    """A guess that does not import torch."""
    return device.startswith("cuda") or (device == "auto" and bool(shutil.which("nvidia-smi")))


def _set_up(name: str, host: str, *ports: int) -> None:
    """Starts logging, and finds a port in use before a model has been loaded in vain."""
    logging.basicConfig(format=f"%(asctime)s {name:7} %(levelname)s %(message)s", datefmt="%X")
    for package in _OUR_PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)
    with contextlib.ExitStack() as bound:
        for port in ports:
            bound.enter_context(bind(host, port))


def _run(
    context: typer.Context, service: Callable[[Callable[..., None]], Coroutine[None, None, None]]
) -> None:
    """Runs a service until SIGINT or SIGTERM."""

    def on_ready(address: str, url: str = "") -> None:
        logger.info("listening on %s", f"{address} (gRPC) and {url}" if url else address)
        if parent := context.obj:
            parent.report(address=address, url=url)

    async def run() -> None:
        task = asyncio.create_task(service(on_ready))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    # A full collection would walk all that torch imports, and stall every stream meanwhile.
    gc.freeze()
    asyncio.run(run())
