"""The gateway's settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from seedspec.errors import StartupError
from seedspec.parameters import LogprobsMode, SeedScope
from seedspec.tls import Tls
from seedspec.transport.update_access import UpdateAccess
from seedspec.workers.sampling import Acceptance

CPU_CHUNK_TOKENS, GPU_CHUNK_TOKENS = 128, 2048
_RATIO_DRAFT_TOKENS = 4


@dataclass(frozen=True)
class BatchLimits:
    max_batch_size: int = 256  # sequences that run at once on one verifier
    prefill_chunk_tokens: int | None = None  # prompt tokens in one round, beside the decoding rows
    max_grammar_bytes: int = 1 << 30  # for the matchers of dear grammars, on one verifier

    def chunk_tokens(self, on_gpu: bool) -> int:
        """Returns the most prompt tokens for one round.

        By default, about the fewest that keep the device's arithmetic busy.
        """
        return self.prefill_chunk_tokens or (GPU_CHUNK_TOKENS if on_gpu else CPU_CHUNK_TOKENS)


@dataclass(frozen=True)
class DraftSettings:
    num_draft_tokens: int | None = None  # None is "auto"
    overlap: bool = True  # where the workers have cores of their own, and it pays
    timeout_seconds: float = 10.0
    acceptance: Acceptance = Acceptance.coupled

    @property
    def fixed_length(self) -> int | None:
        """The length of every draft, or None if the planner chooses.

        Under the ratio rule the length decides the reply, so it may not follow the load.
        """
        if self.acceptance is Acceptance.ratio and self.num_draft_tokens is None:
            return _RATIO_DRAFT_TOKENS
        return self.num_draft_tokens

    def check(self, has_drafter: bool) -> None:
        if self.acceptance is Acceptance.ratio and not (has_drafter and self.fixed_length):
            raise StartupError("--acceptance ratio needs a drafter, and drafts of at least 1 token")


@dataclass(frozen=True)
class WorkerSettings:
    timeout_seconds: float = 5.0  # for an answer to a ping
    round_seconds: float = 300.0  # for a round that has to be waited for
    wait_seconds: float = 30.0  # how long requests wait when no worker that they need is left
    tls: Tls | None = None


@dataclass(frozen=True)
class RequestLimits:
    max_queue: int = 4096  # replies, running or waiting
    max_request_bytes: int = 8 << 20
    max_unread_bytes: int = 16 << 20  # of one stream
    max_reply_bytes: int = 128 << 20  # held for one request: whole replies, and prompts' logprobs
    max_input_bytes: int = 128 << 20  # of all requests, from their first byte to their end
    max_output_bytes: int = 384 << 20  # held for all requests
    max_connections: int = 8192  # on each port
    send_seconds: float = 45.0  # for a client to send its request
    read_seconds: float = 60.0  # for a client to read on, once its replies have ended

    @property
    def input_bytes(self) -> int:
        """The bound on all requests' bytes. It has room for the largest that is allowed."""
        return max(self.max_input_bytes, self.max_request_bytes)

    @property
    def output_bytes(self) -> int:
        """The bound on all output. It has room for the largest replies, and their encoding."""
        return max(self.max_output_bytes, 3 * self.max_reply_bytes, self.max_unread_bytes)


@dataclass(frozen=True)
class ReplySettings:
    """The flags that decide how requests are read. At their defaults they add nothing to the
    fingerprint.
    """

    parses_reasoning: bool = False
    uses_generation_config: bool = False  # the checkpoint's sampling defaults
    logprobs_mode: LogprobsMode = "raw"
    seed_scope: SeedScope = "request"
    clamps_max_tokens: bool = False


@dataclass(frozen=True)
class Ports:
    host: str
    grpc: int
    http: int | None  # None is no HTTP front
    tls: Tls | None = None


@dataclass(frozen=True)
class GatewayConfig:
    model: str
    verifiers: Sequence[str]
    drafters: Sequence[str] = ()
    served_model_name: str | None = None
    batch: BatchLimits = BatchLimits()
    draft: DraftSettings = DraftSettings()
    workers: WorkerSettings = WorkerSettings()
    requests: RequestLimits = RequestLimits()
    api_keys: Sequence[str] = field(default=(), repr=False)
    record_prompts: bool = False
    receipts: Path | None = None
    ignores_priority: bool = False
    replies: ReplySettings = ReplySettings()
    access: UpdateAccess = field(default_factory=UpdateAccess)
    policies_file: Path | None = None

    @property
    def served_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def propose_timeout_seconds(self) -> float:
        is_optional = self.draft.acceptance is Acceptance.coupled
        return self.draft.timeout_seconds if is_optional else self.workers.round_seconds
