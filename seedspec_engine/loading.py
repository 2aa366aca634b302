"""From a model's name to a running engine, or to one line that says why not."""

import logging
import uuid
from dataclasses import dataclass

from seedspec.errors import StartupError
from seedspec.fingerprint import config_digest
from seedspec.grammar import GrammarCompiler
from seedspec.model_files import ModelFiles
from seedspec.protocol import WorkerInfo, pages_for
from seedspec.token_bytes import TokenBytes
from seedspec.vocabulary import Vocabulary, load_tokenizer
from seedspec_engine import host
from seedspec_engine.backends import select_backend
from seedspec_engine.backends.interface import NUMERICS_VERSION, Backend
from seedspec_engine.checkpoint import dtype_name
from seedspec_engine.engine import Engine
from seedspec_engine.models import open_model
from seedspec_engine.models.description import Model
from seedspec_engine.models.int8 import Int8Model
from seedspec_engine.sequences import CacheLimits, SequenceCache

logger = logging.getLogger(__name__)

_WORKING_BYTES = 256 << 20  # a step's activations, and the tensor in flight while loading
_WARM_BYTES = 32 << 20
_MAX_DEFAULT_KV_TOKENS = 1 << 20


@dataclass(frozen=True)
class EngineConfig:
    model: str
    backend: str = "auto"
    threads: int | None = None
    kv_cache_tokens: int | None = None
    max_model_len: int | None = None
    quantize: str = "none"  # or "int8"
    prefix_cache: bool = True
    lease_seconds: float = 60.0


def load_engine(config: EngineConfig, memory_share: float) -> Engine:
    """Unless its size is given, the KV pool gets `memory_share` of what the weights leave."""
    try:
        return _load(config, memory_share)
    except MemoryError as error:
        raise StartupError(f"not enough memory to load model {config.model!r}") from error


def _load(config: EngineConfig, memory_share: float) -> Engine:
    files = ModelFiles.locate(config.model)
    tokenizer = load_tokenizer(files)
    vocabulary = Vocabulary.of(tokenizer)
    model = open_model(files, vocabulary.size)
    if config.quantize == "int8":
        model = Int8Model(model)
    backend_type = select_backend(config.backend)
    num_pages = _size_pool(config, model, backend_type, memory_share)
    kv_tokens = num_pages * backend_type.page_size
    context_length = _context_length(config, model, kv_tokens)
    threads = config.threads or host.default_threads()
    backend = backend_type(model, num_pages, threads)

    logger.info(
        "loaded %s: %s of %s on %s; threads: %d, context: %d tokens, KV pool: %d tokens",
        *(config.model, _size(model.num_bytes), dtype_name(model.dtype), backend.description),
        *(threads, context_length, kv_tokens),
    )
    info = WorkerInfo(
        worker_id=uuid.uuid4().hex,
        model=config.model,
        fingerprint_parts={
            "weights": model.checkpoint.digest(),
            "config": config_digest(files.read_json("config.json")),
            "dtype": dtype_name(model.checkpoint.dtype),
            "quantization": config.quantize,
            "numerics": str(NUMERICS_VERSION),
            "kernels": backend.family,
        },
        tokenizer_hash=vocabulary.hash,
        vocab_size=model.vocab_size,
        context_length=context_length,
        page_size=backend.page_size,
        num_pages=num_pages,
        seat=host.seat(threads),
    )
    limits = CacheLimits(
        model.vocab_size,
        context_length,
        backend.page_size,
        num_pages,
        config.lease_seconds,
        config.prefix_cache,
    )
    cache = SequenceCache(limits, GrammarCompiler(TokenBytes(tokenizer), model.vocab_size))
    return Engine(info, backend, cache, _WARM_BYTES // backend.page_bytes(model))


def _size_pool(config: EngineConfig, model: Model, backend: type[Backend], share: float) -> int:
    """The number of KV pages."""
    page_bytes, available = backend.page_bytes(model), host.available_memory()
    spare = available - model.num_bytes - _WORKING_BYTES
    if config.kv_cache_tokens:
        num_pages = pages_for(config.kv_cache_tokens, backend.page_size)
    else:
        most = _MAX_DEFAULT_KV_TOKENS // backend.page_size
        num_pages = max(1, min(int(spare * share) // page_bytes, most))
    if num_pages * page_bytes > spare:
        pool = f", {_size(num_pages * page_bytes)} for --kv-cache-tokens {config.kv_cache_tokens}"
        raise StartupError(
            f"not enough memory for model {config.model!r}: it needs "
            f"{_size(model.num_bytes)} for weights"
            f"{pool if config.kv_cache_tokens else ''} and {_size(_WORKING_BYTES)} to work in, "
            f"and {_size(available)} is available"
        )
    return num_pages


def _context_length(config: EngineConfig, model: Model, kv_tokens: int) -> int:
    """A sequence must fit the pool by itself, or preempting the others would not help it."""
    trained = model.architecture.context_length
    if config.max_model_len is None:
        if kv_tokens < trained:
            logger.warning("the KV pool cuts the context from %d to %d tokens", trained, kv_tokens)
        return min(trained, kv_tokens)
    for limit, what in [(trained, "the model's context"), (kv_tokens, "the KV pool")]:
        if config.max_model_len > limit:
            raise StartupError(
                f"--max-model-len {config.max_model_len} is more than {what} of {limit} tokens"
            )
    return config.max_model_len


def _size(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.1f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:.0f} MB"
