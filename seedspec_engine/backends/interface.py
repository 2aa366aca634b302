"""What a backend does: one step of a model over a ragged batch, or a speculator's stages."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from seedspec.sampling import Proposal, Sampling, Stream
from seedspec.types import TokenLogprobs
from seedspec_engine import host
from seedspec_engine.models.description import Model
from seedspec_engine.models.speculator import Speculator

# Raise it with any change that alters an output bit. It is part of the fingerprint.
NUMERICS_VERSION = 1

# Picked from logits that hold a NaN or +infinity, or nothing that is finite and allowed.
NO_TOKEN = -1

# [picks, ceil(vocab / 32)]. Bit t % 32 of word t // 32 is set if token t is allowed.
Masks: TypeAlias = NDArray[np.uint32]


@dataclass(frozen=True, slots=True)
class PickContext:
    """What a segment's picks depend on besides their logits and their sampling."""

    history: Sequence[int] = ()  # for penalties: the sequence, through the segment's last token
    prompt_length: int = 0
    masks: Masks | None = None
    with_confidence: bool = False
    stream: Stream = Stream.PICK
    proposals: Sequence[Proposal] = ()  # the first picks judge one each, by the ratio rule


@dataclass(frozen=True, slots=True)
class Segment:
    """Tokens that extend one sequence. Prefill, decoding and verification are all this."""

    tokens: Sequence[int]
    start: int  # the position of tokens[0]; the cache holds all before it
    block_table: Sequence[int]  # the sequence's pages, with room for the new tokens
    num_picks: int  # each of this many last rows picks the token that follows it
    sampling: Sampling
    context: PickContext = PickContext()
    scored_tokens: Sequence[int] = ()  # the tokens that follow the rows just before those
    # If given, the page that `start` lies in is fresh. Its earlier tokens are copied from this one,
    # which an earlier segment of the same step may be writing.
    forked_page: int | None = None


@dataclass(frozen=True, slots=True)
class Pick:
    token: int
    logprobs: TokenLogprobs | None = None  # if the sampling asked for them
    # The rest is there if the context asked. A confidence is a softmax value of the noisy scores.
    confidence: float = 0.0
    runner_up: int = NO_TOKEN
    runner_up_confidence: float = 0.0


@dataclass(frozen=True, slots=True)
class SegmentOutput:
    picks: list[Pick]
    scores: list[Pick]  # of the scored tokens, with raw logprobs
    hidden_states: torch.Tensor | None = None  # [picks, hidden]: the head's input


class Backend(ABC):
    """A row's outputs may depend only on its sequence's tokens, its position and its sampling:
    never on the other rows, on how the sequence was cut into segments, on which pages it has, or
    on the thread count.
    """

    @abstractmethod
    def step(
        self, segments: Sequence[Segment], *, hidden_states: bool = False
    ) -> list[SegmentOutput]:
        """Writes the segments' keys and values to their pages, and makes their picks.

        Only a bounded number of rows have logits at once, however many are scored.
        """

    @abstractmethod
    def discard_pages(self, pages: Sequence[int]) -> None:
        """Frees the memory behind pages that hold nothing of use. They may be used again."""


@dataclass(frozen=True, slots=True)
class Stem:
    """The end of a sequence, for a speculator to go on from."""

    hidden_state: torch.Tensor  # [hidden], fp32: the target's, where it produced `token`
    token: int
    position: int  # of the token that follows it
    sampling: Sampling
    context: PickContext = PickContext()  # it has no masks, and guesses don't join its history


class SpeculatorBackend(ABC):
    """A stem's picks depend on that stem alone."""

    @abstractmethod
    def speculate(self, stems: Sequence[Stem], num_stages: int) -> list[list[Pick]]:
        """One pick for each stem and stage. Those after a NO_TOKEN mean nothing."""


class Platform(ABC):
    """A set of kernels on a device. It makes backends."""

    family: str  # platforms of one family give the same bits
    description: str  # for the log
    page_size: int
    gpu = ""  # its UUID
    working_bytes = 256 << 20  # a step's activations, and the tensor in flight while loading

    def available_memory(self) -> int:
        return host.available_memory()

    @abstractmethod
    def page_bytes(self, model: Model) -> int: ...

    @abstractmethod
    def load(self, model: Model, num_pages: int) -> Backend: ...

    @abstractmethod
    def load_speculator(self, speculator: Speculator) -> SpeculatorBackend: ...
