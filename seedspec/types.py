"""Requests and replies as plain Python values. generation.proto documents each field."""

import datetime
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias, TypedDict

FinishReason: TypeAlias = Literal["stop", "length"]


class Message(TypedDict):
    role: str
    content: str


@dataclass(frozen=True)
class Chat:
    """A conversation. A bare list of messages will do, unless the template needs a date."""

    messages: Sequence[Message]
    date: datetime.date | None = None


Prompt: TypeAlias = str | Sequence[int] | Sequence[Message] | Chat


class Parameters(TypedDict, total=False):
    """How to sample, and when to stop. None is the same as leaving a parameter out."""

    seed: int | None
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    stop: str | Sequence[str] | None
    logprobs: int | None


class TopLogprob(NamedTuple):
    token_id: int
    logprob: float


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    token_id: int
    logprob: float
    top: tuple[TopLogprob, ...] = ()


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    accepted_draft_tokens: int
    rejected_draft_tokens: int


@dataclass(frozen=True, slots=True)
class Completion:
    """A reply, or a piece of one. Only the last piece has `finish_reason` and `usage`."""

    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprobs, ...]
    seed: int
    fingerprint: str
    finish_reason: FinishReason | None = None
    usage: Usage | None = None

    @staticmethod
    def join(pieces: Iterable["Completion"]) -> "Completion":
        """The reply that a stream's pieces add up to."""
        parts = list(pieces)
        return replace(
            parts[-1],
            text="".join(part.text for part in parts),
            token_ids=tuple(token for part in parts for token in part.token_ids),
            logprobs=tuple(entry for part in parts for entry in part.logprobs),
        )


@dataclass(frozen=True)
class ModelInfo:
    name: str
    context_length: int
    vocab_size: int
    fingerprint: str
    fingerprint_parts: Mapping[str, str]
