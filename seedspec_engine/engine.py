"""A loaded model with its cache of sequences: what a worker is built on."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from seedspec.protocol import WorkerInfo
from seedspec.sampling import Proposal, Sampling, Stream
from seedspec_engine.backends.interface import Backend, Masks, PickContext, Segment, SegmentOutput
from seedspec_engine.sequences import CachedSequence, SequenceCache


@dataclass(frozen=True, slots=True)
class Extension:
    """Tokens to add to a sequence that has room for them. The rest is as in a Segment."""

    sequence: CachedSequence
    tokens: Sequence[int]
    num_picks: int
    sampling: Sampling
    masks: Masks | None = None
    scored_tokens: Sequence[int] = ()
    with_confidence: bool = False
    stream: Stream = Stream.PICK
    proposals: Sequence[Proposal] = ()

    def segments(self, page_size: int) -> Iterator[Segment]:
        """Its own, and then one for each of the sequence's branches, which can have no masks."""
        held = self.sequence
        penalized = self.num_picks and self.sampling.has_penalties
        history = [*held.tokens[:], *self.tokens] if penalized else []
        prompt_length = held.setup.prompt_length
        yield Segment(
            tokens=self.tokens,
            start=len(held.tokens),
            block_table=held.block_table,
            num_picks=self.num_picks,
            sampling=self.sampling,
            context=PickContext(
                history,
                prompt_length,
                self.masks,
                self.with_confidence,
                self.stream,
                self.proposals,
            ),
            scored_tokens=self.scored_tokens,
        )
        for branch in held.branches:
            shared = branch.position // page_size
            own_history = [*history[: branch.position], branch.token] if penalized else []
            yield Segment(
                tokens=[branch.token],
                start=branch.position,
                block_table=[*held.block_table[:shared], branch.page],
                num_picks=1,
                sampling=self.sampling,
                context=PickContext(own_history, prompt_length),
                forked_page=held.block_table[shared],
            )


@dataclass(frozen=True, slots=True)
class Extended:
    own: SegmentOutput
    branches: Sequence[SegmentOutput]


@dataclass
class Engine:
    """Not thread-safe: a worker calls it from one thread."""

    info: WorkerInfo
    backend: Backend
    cache: SequenceCache
    warm_pages: int  # free pages that keep their memory, to save faulting it in again
    model_seconds: float = 0.0

    def extend(
        self, extensions: Sequence[Extension], *, hidden_states: bool = False
    ) -> list[Extended]:
        """Runs one step of the model."""
        segments = [each for it in extensions for each in it.segments(self.info.page_size)]
        start = time.perf_counter()
        outputs = iter(self.backend.step(segments, hidden_states=hidden_states))
        self.model_seconds += time.perf_counter() - start

        results = []
        for extension in extensions:
            sequence = extension.sequence
            results.append(Extended(next(outputs), [next(outputs) for _ in sequence.branches]))
            sequence.tokens.extend(extension.tokens)
            self.cache.publish(sequence)
        return results

    def return_spare_memory(self) -> None:
        if pages := self.cache.pages.cool(keep=self.warm_pages):
            self.backend.discard_pages(pages)
