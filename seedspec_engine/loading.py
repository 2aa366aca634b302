"""From a model's name to a running engine, or to one line that says why not."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from seedspec.errors import StartupError
from seedspec.model.files import ADAPTER_CONFIG, ModelFiles
from seedspec.model.fingerprint import config_digest
from seedspec.model.grammar import GrammarCompiler
from seedspec.model.token_bytes import TokenBytes
from seedspec.model.vocabulary import Vocabulary
from seedspec.workers.messages import WorkerInfo
from seedspec.workers.paging import pages_for
from seedspec.workers.processors import Processors
from seedspec_engine import host, self_check
from seedspec_engine.backends import select_platforms
from seedspec_engine.backends.interface import NUMERICS_VERSION, Platform, SpeculatorBackend
from seedspec_engine.checkpoint import Checkpoint, dtype_name
from seedspec_engine.engine import Engine
from seedspec_engine.models import is_speculator, open_model, open_speculator
from seedspec_engine.models.model import Model
from seedspec_engine.models.speculator import SpeculatorShape
from seedspec_engine.sequences import CacheLimits, SequenceCache

logger = logging.getLogger(__name__)

_MOST_NAMED = 8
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
    device: str = "auto"
    gpu_memory_fraction: float | None = None  # it takes the place of `memory_share` on a GPU
    self_check: bool = True
    revision: str | None = None  # a commit, tag or branch of a model on the hub
    gpu_memory_utilization: float | None = None  # the most that it takes of the whole card


@dataclass(frozen=True)
class LoadedSpeculator:
    name: str
    shape: SpeculatorShape
    backend: SpeculatorBackend
    fingerprint_parts: dict[str, str]
    processors: Processors


def load_engine(config: EngineConfig, memory_share: float) -> Engine:
    """Loads a model. By default its KV pool gets `memory_share` of what the weights leave."""
    with _enough_memory(config):
        return _load(config, memory_share)


def load_speculator(config: EngineConfig) -> LoadedSpeculator:
    files = ModelFiles.locate(config.model, config.revision)
    speculator = open_speculator(files, int8=config.quantize == "int8")
    threads = config.threads or host.default_threads()
    platforms = select_platforms(config.backend, config.device, threads, attention=False)
    platform = platforms[0]
    _spare_memory(config, platform, speculator.num_bytes)
    with _enough_memory(config):
        if config.self_check:
            platform, backend = self_check.first_sound_speculator(platforms, speculator)
        else:
            backend = platform.load_speculator(speculator)
    logger.info(
        "loaded %s: %s of %s on %s; it drafts up to %d tokens",
        *(files.label, _size(speculator.num_bytes), dtype_name(speculator.dtype)),
        *(platform.description, speculator.num_stages),
    )
    parts = _fingerprint_parts(config, files, speculator.checkpoint, platform)
    processors = host.processors(threads, platform.gpu)
    return LoadedSpeculator(config.model, speculator.shape, backend, parts, processors)


def _load(config: EngineConfig, memory_share: float) -> Engine:
    files = ModelFiles.locate(config.model, config.revision)
    if is_speculator(files):
        raise StartupError(f"model {config.model!r} is a speculator: name it with --draft")
    vocabulary = Vocabulary.load(files)
    threads = config.threads or host.default_threads()
    platforms = select_platforms(config.backend, config.device, threads)
    model = open_model(files, vocabulary.size, int8=config.quantize == "int8")
    _spare_memory(config, platforms[0], model.num_bytes)  # before any weights are read

    platform = self_check.first_sound(platforms, model) if config.self_check else platforms[0]
    num_pages = _size_pool(config, model, platform, memory_share)
    kv_tokens = num_pages * platform.page_size
    context_length = _context_length(config, model, kv_tokens)
    model = replace(model, served_context=context_length)
    windows = tuple(model.kv_groups.windows)  # the pool has `num_pages` for each group
    with self_check.reporting(platform):
        backend = platform.load(model, num_pages * len(windows))
        if config.self_check:
            self_check.check_backend(platform, backend, model, num_pages * len(windows))

    for warning in sorted(model.family.warnings):
        logger.warning("in config.json of model %r, %s", files.name, warning)
    _warn_of_unserved_weights(files, model)
    logger.info(
        "loaded %s: %s of %s on %s; threads: %d, context: %d tokens, KV pool: %d tokens",
        *(files.label, _size(model.num_bytes), dtype_name(model.dtype), platform.description),
        *(threads, context_length, kv_tokens),
    )
    info = WorkerInfo(
        worker_id=uuid.uuid4().hex,
        model=config.model,
        fingerprint_parts=_fingerprint_parts(config, files, model.checkpoint, platform)
        | model.family.fingerprint_parts
        | vocabulary.fingerprint_parts,
        tokenizer_hash=vocabulary.hash,
        vocab_size=model.vocab_size,
        context_length=context_length,
        page_size=platform.page_size,
        num_pages=num_pages,
        processors=host.processors(threads, platform.gpu),
        hidden_size=model.hidden_size,
        embedding_rows=model.embedding_rows,
        expert_share=model.expert_share,
        routed_share=model.routed_share,
        revision=files.revision or "",
        group_windows=windows,
    )
    limits = CacheLimits(
        model.vocab_size,
        context_length,
        platform.page_size,
        num_pages,
        config.lease_seconds,
        config.prefix_cache,
        windows,
    )
    grammars = GrammarCompiler(TokenBytes(vocabulary.tokenizer), model.vocab_size)
    cache = SequenceCache(limits, grammars)
    return Engine(info, backend, cache, _WARM_BYTES * len(windows) // platform.page_bytes(model))


def _warn_of_unserved_weights(files: ModelFiles, model: Model) -> None:
    """Names weights that a user may think are served. Call it once the model is loaded."""
    unused = model.family.unused_tensors
    if unread := [name for name in model.checkpoint.unread() if not unused.search(name)]:
        more = f" and {len(unread) - _MOST_NAMED} more" if len(unread) > _MOST_NAMED else ""
        logger.warning(
            "model %r has tensors that its config.json gives no use for, so its replies may be "
            "wrong: %s%s",
            *(files.name, ", ".join(map(repr, unread[:_MOST_NAMED])), more),
        )
    if files.has(ADAPTER_CONFIG):
        logger.warning(
            "model %r also holds a PEFT adapter (%s), which is not applied. To serve it, merge it "
            "with PEFT's merge_and_unload(), and save the result to a folder of its own",
            *(files.name, ADAPTER_CONFIG),
        )


def _fingerprint_parts(
    config: EngineConfig, files: ModelFiles, checkpoint: Checkpoint, platform: Platform
) -> dict[str, str]:
    """Returns a worker's parts of the fingerprint, and closes the checkpoint.

    So no weight can be read that the fingerprint does not cover.
    """
    checkpoint.close()
    host.release_freed_memory()  # the copies from which the weights were packed and hashed
    return {
        "weights": checkpoint.digest(),
        "config": config_digest(files.read_json("config.json")),
        "dtype": dtype_name(checkpoint.dtype),
        "quantization": config.quantize,
        "numerics": str(NUMERICS_VERSION),
        "kernels": platform.family,
    }


@contextmanager
def _enough_memory(config: EngineConfig) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise StartupError(f"not enough memory to load model {config.model!r}") from error
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"not enough GPU memory to load model {config.model!r}; if another worker shares the "
            "card, start it first, or lower --gpu-memory-"
            + ("utilization" if config.gpu_memory_utilization else "fraction")
        ) from error


def _spare_memory(config: EngineConfig, platform: Platform, weights: int, pool: int = 0) -> int:
    """Returns the bytes that the weights and the pool leave, and raises if they don't fit."""
    available, limit = platform.available_memory(), ""
    if platform.gpu and (share := config.gpu_memory_utilization):
        available = min(available, int(share * platform.gpu_bytes))
        limit = " within --gpu-memory-utilization"
    spare = available - weights - pool - platform.working_bytes
    if spare < 0:
        asked = config.kv_cache_tokens
        for_pool = f", {_size(pool)} for {f'--kv-cache-tokens {asked}' if asked else 'a KV page'}"
        raise StartupError(
            f"not enough {'GPU ' if platform.gpu else ''}memory for model {config.model!r}: it "
            f"needs {_size(weights)} for weights{for_pool if pool else ''} and "
            f"{_size(platform.working_bytes)} to work in, and {_size(available)} is "
            f"available{limit}"
        )
    return spare


def _size_pool(config: EngineConfig, model: Model, platform: Platform, share: float) -> int:
    """Returns the number of KV pages."""
    page_bytes = platform.page_bytes(model)
    if config.gpu_memory_utilization and not platform.gpu:
        logger.warning("--gpu-memory-utilization has no effect on a CPU: see --kv-cache-tokens")
    if config.kv_cache_tokens:
        num_pages = pages_for(config.kv_cache_tokens, platform.page_size)
    else:
        if platform.gpu and config.gpu_memory_fraction is not None:
            share = config.gpu_memory_fraction
        fitting = int(share * _spare_memory(config, platform, model.num_bytes)) // page_bytes
        num_pages = max(1, min(fitting, _MAX_DEFAULT_KV_TOKENS // platform.page_size))
    _spare_memory(config, platform, model.num_bytes, num_pages * page_bytes)
    return num_pages


def _context_length(config: EngineConfig, model: Model, kv_tokens: int) -> int:
    """Returns the context to serve. One sequence must fit the pool, or no preemption could help."""
    trained = model.context_length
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
