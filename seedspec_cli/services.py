"""A command for each service. Each imports its service late, so the rest start quickly."""

import logging

import typer

from gateway.config import (
    BatchLimits,
    DraftSettings,
    GatewayConfig,
    Ports,
    RequestLimits,
    WorkerSettings,
)
from seedspec.transport.drain import DEFAULT_DRAIN_SECONDS, Drain
from seedspec.transport.rpc import is_loopback
from seedspec.workers.sampling import Acceptance
from seedspec_cli import options as opt
from seedspec_cli import reply_options as replies
from seedspec_cli.running import run, set_up

logger = logging.getLogger(__name__)


def gateway(
    context: typer.Context,
    verifier: opt.Verifiers,
    drafter: opt.Drafters = None,
    model: opt.Model = opt.DEFAULT_MODEL,
    revision: opt.Revision = None,
    num_draft_tokens: opt.NumDraftTokens = "auto",
    acceptance: opt.Acceptance = Acceptance.coupled,
    no_overlap: opt.NoOverlap = False,
    host: opt.Host = opt.DEFAULT_HOST,
    grpc_port: opt.GrpcPort = opt.DEFAULT_GRPC_PORT,
    http_port: opt.HttpPort = opt.DEFAULT_HTTP_PORT,
    served_model_name: opt.ServedModelName = None,
    chat_template: replies.ChatTemplate = None,
    reasoning_parser: replies.ReasoningParser = "none",
    generation_config: replies.GenerationConfig = "none",
    logprobs_mode: replies.DefaultLogprobsMode = "raw",
    seed_scope: replies.DefaultSeedScope = "request",
    clamp_max_tokens: replies.ClampMaxTokens = False,
    max_batch_size: opt.MaxBatchSize = BatchLimits.max_batch_size,
    prefill_chunk_tokens: opt.PrefillChunkTokens = BatchLimits.prefill_chunk_tokens,
    ignore_priority: opt.IgnorePriority = False,
    max_queue: opt.MaxQueue = RequestLimits.max_queue,
    max_request_bytes: opt.MaxRequestBytes = RequestLimits.max_request_bytes,
    max_unread_bytes: opt.MaxUnreadBytes = RequestLimits.max_unread_bytes,
    max_reply_bytes: opt.MaxReplyBytes = RequestLimits.max_reply_bytes,
    max_input_bytes: opt.MaxInputBytes = RequestLimits.max_input_bytes,
    max_output_bytes: opt.MaxOutputBytes = RequestLimits.max_output_bytes,
    max_connections: opt.MaxConnections = RequestLimits.max_connections,
    send_seconds: opt.SendSeconds = RequestLimits.send_seconds,
    read_seconds: opt.ReadSeconds = RequestLimits.read_seconds,
    worker_timeout: opt.WorkerTimeout = WorkerSettings.timeout_seconds,
    round_timeout: opt.RoundTimeout = WorkerSettings.round_seconds,
    worker_wait: opt.WorkerWait = WorkerSettings.wait_seconds,
    api_key: opt.ApiKeys = None,
    tls_cert: opt.TlsCert = None,
    tls_key: opt.TlsKey = None,
    worker_cert: opt.WorkerCert = None,
    worker_key: opt.WorkerKey = None,
    worker_ca: opt.WorkerCa = None,
    drain_seconds: opt.DrainSeconds = DEFAULT_DRAIN_SECONDS,
    log_format: opt.LogFormat = opt.LogStyle.text,
    no_request_log: opt.NoRequestLog = False,
    record_prompts: opt.RecordPrompts = False,
    receipts: opt.Receipts = None,
) -> None:
    """Run the gateway. It reads the model's tokenizer, and not its weights."""
    set_up("gateway", log_format, host, grpc_port, http_port)
    from seedspec.transport.tracing import exporting, use_configured_propagators

    use_configured_propagators()
    from gateway import server
    from gateway.core import Gateway
    from gateway.text.codec import TextCodec
    from seedspec.model.files import ModelFiles

    if no_request_log:
        logging.getLogger("gateway.observing").setLevel(logging.WARNING)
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
        workers=WorkerSettings(
            worker_timeout,
            round_timeout,
            worker_wait,
            opt.worker_tls(worker_cert, worker_key, worker_ca),
        ),
        requests=RequestLimits(
            max_queue=max_queue,
            max_request_bytes=max_request_bytes,
            max_unread_bytes=max_unread_bytes,
            max_reply_bytes=max_reply_bytes,
            max_input_bytes=max_input_bytes,
            max_output_bytes=max_output_bytes,
            max_connections=max_connections,
            send_seconds=send_seconds,
            read_seconds=read_seconds,
        ),
        api_keys=api_key or (),
        record_prompts=record_prompts,
        receipts=receipts,
        ignores_priority=ignore_priority,
        replies=replies.reply_settings(
            reasoning_parser, generation_config, logprobs_mode, seed_scope, clamp_max_tokens
        ),
    )
    files = ModelFiles.locate(model, revision)
    codec = TextCodec(files, replies.read_chat_template(chat_template))
    logger.info("read the tokenizer of %s", files.label)
    ports = Ports(host, grpc_port, http_port, opt.front_tls(tls_cert, tls_key))
    drain = Drain(drain_seconds)
    if not (api_key or is_loopback(host)):
        logger.warning("anyone who can reach %s may use this server: see --api-key", host)
    with exporting("gateway"):
        run(
            lambda ready: server.serve(Gateway(config, codec), ports, ready, drain),
            drain,
            context.obj,
        )


def draft(
    context: typer.Context,
    draft: opt.DraftModel = opt.DEFAULT_DRAFT,
    draft_revision: opt.DraftModelRevision = None,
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
    round_timeout: opt.RoundTimeout = WorkerSettings.round_seconds,
    worker_cert: opt.WorkerCert = None,
    worker_key: opt.WorkerKey = None,
    worker_ca: opt.WorkerCa = None,
    drain_seconds: opt.DrainSeconds = DEFAULT_DRAIN_SECONDS,
    log_format: opt.LogFormat = opt.LogStyle.text,
) -> None:
    """Run a draft service."""
    set_up("draft", log_format, host, port)
    tls = opt.worker_tls(worker_cert, worker_key, worker_ca)
    from draft_service import server
    from seedspec.transport.tracing import exporting
    from seedspec_engine.loading import EngineConfig
    from seedspec_engine.worker import Endpoint

    config = EngineConfig(
        draft,
        revision=draft_revision,
        backend=backend,
        threads=threads,
        kv_cache_tokens=kv_cache_tokens,
        max_model_len=max_model_len,
        quantize=draft_quantize,
        prefix_cache=not no_prefix_cache,
        device=device,
        gpu_memory_fraction=gpu_memory_fraction,
    )
    with exporting("draft"):
        engine = server.load(config)
        at = Endpoint(host, port, tls, Drain(drain_seconds), round_timeout)
        run(lambda ready: server.serve(engine, at, ready), at.drain, context.obj)


def verify(
    context: typer.Context,
    model: opt.Model = opt.DEFAULT_MODEL,
    revision: opt.Revision = None,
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
    round_timeout: opt.RoundTimeout = WorkerSettings.round_seconds,
    worker_cert: opt.WorkerCert = None,
    worker_key: opt.WorkerKey = None,
    worker_ca: opt.WorkerCa = None,
    drain_seconds: opt.DrainSeconds = DEFAULT_DRAIN_SECONDS,
    log_format: opt.LogFormat = opt.LogStyle.text,
) -> None:
    """Run a verifier."""
    set_up("verify", log_format, host, port)
    tls = opt.worker_tls(worker_cert, worker_key, worker_ca)
    from seedspec.transport.tracing import exporting
    from seedspec_engine.loading import EngineConfig, load_engine
    from seedspec_engine.worker import Endpoint
    from verify_service import server

    config = EngineConfig(
        model,
        revision=revision,
        backend=backend,
        threads=threads,
        kv_cache_tokens=kv_cache_tokens,
        max_model_len=max_model_len,
        quantize=quantize,
        prefix_cache=not no_prefix_cache,
        device=device,
        gpu_memory_fraction=gpu_memory_fraction,
    )
    with exporting("verifier"):
        engine = load_engine(config, server.KV_MEMORY_SHARE)
        at = Endpoint(host, port, tls, Drain(drain_seconds), round_timeout)
        run(lambda ready: server.serve(engine, at, ready), at.drain, context.obj)
