"""The gateway's settings."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class BatchLimits:
    max_batch_size: int = 256  # sequences that run at once on one verifier
    prefill_chunk_tokens: int = 128  # prompt tokens in one round, beside the decoding rows


@dataclass(frozen=True)
class DraftSettings:
    num_draft_tokens: int | None = None  # None is "auto"
    overlap: bool = True  # where the workers have cores of their own, and it pays
    timeout_seconds: float = 10.0


@dataclass(frozen=True)
class Ports:
    host: str
    grpc: int
    http: int | None  # None is no HTTP front


@dataclass(frozen=True)
class GatewayConfig:
    model: str
    verifiers: Sequence[str]
    drafters: Sequence[str] = ()
    served_model_name: str | None = None
    batch: BatchLimits = BatchLimits()
    draft: DraftSettings = DraftSettings()
    verifier_wait_seconds: float = 30.0  # how long requests wait for a lost verifier to return
