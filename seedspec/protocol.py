"""What the gateway and the workers say to each other, as plain values, to and from protobuf.

worker.proto documents each field.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from seedspec.types import TokenLogprobs
from seedspec.v1 import verify_pb2, worker_pb2
from seedspec.wire import decode_logprobs, encode_logprobs


@dataclass(frozen=True, slots=True)
class Sampling:
    """All that decides a token besides the logits and the position."""

    seed: int
    choice: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    logprobs: int | None = None


@dataclass(frozen=True, slots=True)
class SequenceSetup:
    prompt_length: int
    sampling: Sampling

    def encode(self) -> worker_pb2.SequenceSetup:
        sampling = self.sampling
        return worker_pb2.SequenceSetup(
            prompt_length=self.prompt_length,
            seed=sampling.seed,
            choice=sampling.choice,
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            logprobs=sampling.logprobs,
        )

    @staticmethod
    def decode(setup: worker_pb2.SequenceSetup) -> "SequenceSetup":
        sampling = Sampling(
            seed=setup.seed,
            choice=setup.choice,
            temperature=setup.temperature,
            top_k=setup.top_k,
            top_p=setup.top_p,
            min_p=setup.min_p,
            logprobs=setup.logprobs if setup.HasField("logprobs") else None,
        )
        return SequenceSetup(setup.prompt_length, sampling)


@dataclass(frozen=True, slots=True)
class SequenceUpdate:
    sequence_id: str
    offset: int
    prefix_hash: int
    tokens: Sequence[int]
    setup: SequenceSetup | None

    def encode(self) -> worker_pb2.SequenceUpdate:
        return worker_pb2.SequenceUpdate(
            sequence_id=self.sequence_id,
            offset=self.offset,
            prefix_hash=self.prefix_hash,
            tokens=self.tokens,
            setup=self.setup.encode() if self.setup else None,
        )

    @staticmethod
    def decode(update: worker_pb2.SequenceUpdate) -> "SequenceUpdate":
        setup = SequenceSetup.decode(update.setup) if update.HasField("setup") else None
        return SequenceUpdate(
            update.sequence_id, update.offset, update.prefix_hash, list(update.tokens), setup
        )


class RefusalReason(Enum):
    UNKNOWN_SEQUENCE = worker_pb2.REFUSAL_REASON_UNKNOWN_SEQUENCE
    NO_ROOM = worker_pb2.REFUSAL_REASON_NO_ROOM
    FAILED = worker_pb2.REFUSAL_REASON_FAILED


@dataclass(frozen=True, slots=True)
class Refusal:
    reason: RefusalReason
    message: str

    def encode(self) -> worker_pb2.Refusal:
        return worker_pb2.Refusal(reason=self.reason.value, message=self.message)

    @staticmethod
    def decode(refusal: worker_pb2.Refusal) -> "Refusal":
        return Refusal(RefusalReason(refusal.reason), refusal.message)


@dataclass(frozen=True, slots=True)
class ProposeEntry:
    update: SequenceUpdate
    num_draft_tokens: int


@dataclass(frozen=True, slots=True)
class VerifyEntry:
    update: SequenceUpdate
    draft: Sequence[int] = ()
    prefill_only: bool = False


@dataclass(frozen=True, slots=True)
class Verdict:
    """The accepted part of a draft, then one token that was not drafted."""

    tokens: Sequence[int]
    logprobs: Sequence[TokenLogprobs] = ()

    @property
    def num_accepted(self) -> int:
        return max(len(self.tokens) - 1, 0)

    def encode(self) -> verify_pb2.Verdict:
        return verify_pb2.Verdict(tokens=self.tokens, logprobs=map(encode_logprobs, self.logprobs))

    @staticmethod
    def decode(verdict: verify_pb2.Verdict) -> "Verdict":
        return Verdict(list(verdict.tokens), list(map(decode_logprobs, verdict.logprobs)))


@dataclass(frozen=True)
class WorkerInfo:
    worker_id: str
    model: str
    fingerprint_parts: Mapping[str, str]
    tokenizer_hash: str
    vocab_size: int
    context_length: int
    page_size: int
    num_pages: int

    def encode(self, load: worker_pb2.WorkerLoad) -> worker_pb2.WorkerInfo:
        return worker_pb2.WorkerInfo(**vars(self), load=load)

    @staticmethod
    def decode(info: worker_pb2.WorkerInfo) -> "WorkerInfo":
        return WorkerInfo(
            worker_id=info.worker_id,
            model=info.model,
            fingerprint_parts=dict(info.fingerprint_parts),
            tokenizer_hash=info.tokenizer_hash,
            vocab_size=info.vocab_size,
            context_length=info.context_length,
            page_size=info.page_size,
            num_pages=info.num_pages,
        )


def pages_for(num_tokens: int, page_size: int) -> int:
    return -(-num_tokens // page_size)
