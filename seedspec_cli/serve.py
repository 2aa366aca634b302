"""`seedspec serve`: the three services as child processes."""

import contextlib
import inspect
import logging
import shutil
from collections.abc import Callable

from gateway.config import BatchLimits, DraftSettings, RequestLimits, WorkerSettings
from gateway.fronts.api_keys import ApiKeys
from gateway.receipts.log import ReceiptLog
from seedspec.errors import StartupError
from seedspec.transport.drain import DEFAULT_DRAIN_SECONDS
from seedspec.workers.sampling import Acceptance
from seedspec_cli import options as opt
from seedspec_cli import reply_options as replies
from seedspec_cli import services
from seedspec_cli.launcher import Launcher, StopRequested
from seedspec_cli.running import set_up

logger = logging.getLogger(__name__)


def serve(
    model: opt.Model = opt.DEFAULT_MODEL,
    revision: opt.Revision = None,
    draft: opt.Draft = None,
    draft_revision: opt.DraftRevision = None,
    num_draft_tokens: opt.NumDraftTokens = "auto",
    acceptance: opt.Acceptance = Acceptance.coupled,
    no_overlap: opt.NoOverlap = False,
    quantize: opt.Quantize = opt.Quantization.none,
    draft_quantize: opt.DraftQuantize = opt.Quantization.int8,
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
    drain_seconds: opt.DrainSeconds = DEFAULT_DRAIN_SECONDS,
    api_key: opt.ApiKeys = None,
    tls_cert: opt.TlsCert = None,
    tls_key: opt.TlsKey = None,
    log_format: opt.LogFormat = opt.LogStyle.text,
    no_request_log: opt.NoRequestLog = False,
    record_prompts: opt.RecordPrompts = False,
    receipts: opt.Receipts = None,
) -> None:
    """Run the gateway, the draft service and the verifier, and restart any that crashes."""
    given = locals().copy()
    set_up("serve", log_format, host, grpc_port, http_port)
    # These fail now, and not after the models load.
    draft = opt.draft_for(model, draft)
    settings = DraftSettings(opt.parse_num_draft_tokens(num_draft_tokens), acceptance=acceptance)
    settings.check(has_drafter=draft is not None)
    replies.read_chat_template(chat_template)
    opt.front_tls(tls_cert, tls_key)
    ApiKeys(api_key or ())
    if receipts:
        ReceiptLog(receipts)
    # Children get commits, so that all load the same one, after a restart too.
    given["revision"] = resolve_commit(model, revision)
    if draft and draft != "suffix":
        given["draft_revision"] = resolve_commit(draft, draft_revision)
    elif draft_revision:
        raise StartupError(
            f"--draft-revision needs a draft model, and --draft is {draft or 'none'}"
        )

    def flags_for(command: Callable[..., None], **own: object) -> dict[str, object]:
        """Returns those of `serve`'s flags that a child's command has."""
        names = inspect.signature(command).parameters
        return {name: value for name, value in given.items() if name in names} | own

    with contextlib.suppress(StopRequested), Launcher() as launcher:
        launcher.stop_on_signals(drain_seconds)
        worker, drafter = {"host": opt.DEFAULT_HOST, "port": 0}, None
        if draft:
            own = {"draft": draft, "device": draft_device or device}
            usual = {"max_model_len": None, "gpu_memory_fraction": None}
            drafter = launcher.start("draft", **flags_for(services.draft, **worker, **own, **usual))
            if _may_use_gpu(device):  # the verifier sizes its pool from what the drafter leaves
                launcher.address_of(drafter)
        verifier = launcher.start("verify", **flags_for(services.verify, **worker))
        addresses = {
            "verifier": launcher.address_of(verifier),
            "drafter": launcher.address_of(drafter) if drafter else None,
        }
        front = launcher.start("gateway", **flags_for(services.gateway, **addresses))
        logger.info(
            "ready on %s (gRPC) and %s; Ctrl-C stops", launcher.address_of(front), front.url
        )
        launcher.supervise()


def resolve_commit(model: str, revision: str | None = None) -> str | None:
    """Returns the commit that a hub model's revision stands for now, or None for a folder."""
    from seedspec.model.files import ModelFiles

    files = ModelFiles.locate(model, revision)
    if files.revision:
        logger.info("using %s", files.label)
    return files.revision


def _may_use_gpu(device: str) -> bool:
    """Guesses whether a device is a GPU, without importing torch."""
    return device.startswith("cuda") or (device == "auto" and bool(shutil.which("nvidia-smi")))
