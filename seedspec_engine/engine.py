"""A loaded model with its cache of sequences: what a worker is built on."""

from collections.abc import Sequence
from dataclasses import dataclass

from seedspec.protocol import Sampling, WorkerInfo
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

    def segment(self) -> Segment:
        held = self.sequence
        penalized = self.num_picks and self.sampling.has_penalties
        history = [*held.tokens[:], *self.tokens] if penalized else []
        return Segment(
            tokens=self.tokens,
            start=len(held.tokens),
            block_table=held.block_table,
            num_picks=self.num_picks,
            sampling=self.sampling,
            context=PickContext(
                history, held.setup.prompt_length, self.masks, self.with_confidence
            ),
            scored_tokens=self.scored_tokens,
        )


@dataclass(frozen=True)
class Engine:
    """Not thread-safe: a worker calls it from one thread."""

    info: WorkerInfo
    backend: Backend
    cache: SequenceCache
    warm_pages: int  # free pages that keep their memory, to save faulting it in again

    def extend(self, extensions: Sequence[Extension]) -> list[SegmentOutput]:
        """Runs one step of the model."""
        outputs = self.backend.step([extension.segment() for extension in extensions])
        for extension in extensions:
            extension.sequence.tokens.extend(extension.tokens)
            self.cache.publish(extension.sequence)
        return outputs

    def return_spare_memory(self) -> None:
        if pages := self.cache.pages.cool(keep=self.warm_pages):
            self.backend.discard_pages(pages)
