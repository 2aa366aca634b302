"""What decides a token. docs/sampling.md specifies the rules, and worker.proto each field."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum


class Acceptance(StrEnum):
    coupled = "coupled"
    ratio = "ratio"


class Stream(IntEnum):
    """Independent noise for each use. The coupled rule uses the first alone."""

    PICK = 0
    DRAFT = 1
    ACCEPT = 2
    RESAMPLE = 3


@dataclass(frozen=True, slots=True)
class Sampling:
    """All that decides a token besides the logits, the tokens before it, and masks."""

    seed: int
    choice: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    logprobs: int | None = None
    sampled_logprobs: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # in order of token id
    vocab_limit: int = 0
    with_support: bool = False

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    num_tokens: int
    opener: bytes
    closer: bytes
    forced_token_ids: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Constraints:
    """All that masks tokens."""

    end_token_ids: tuple[int, ...] = ()
    min_tokens: int = 0
    grammar: str | None = None
    allowed_token_ids: Sequence[int] = ()  # an array, if there are any
    bad_words: tuple[tuple[int, ...], ...] = ()
    thinking_budget: ThinkingBudget | None = None

    @property
    def has_token_rules(self) -> bool:
        """Whether it needs a verifier that `applies_token_rules`."""
        return bool(self.allowed_token_ids or self.bad_words or self.thinking_budget)


@dataclass(frozen=True, slots=True)
class Proposal:
    """Under the ratio rule: a drafted token, and the whole distribution that it was drawn from."""

    token: int
    support: Sequence[int]
    logprobs: Sequence[float]  # one for each of the support
