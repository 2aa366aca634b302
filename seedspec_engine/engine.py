"""A loaded model with its cache of sequences: what a worker is built on."""

from collections.abc import Sequence
from dataclasses import dataclass

from seedspec.protocol import Sampling, WorkerInfo
from seedspec_engine.backends.interface import Backend, Pick, Segment
from seedspec_engine.sequences import CachedSequence, SequenceCache


@dataclass(frozen=True, slots=True)
class Extension:
    """Tokens to add to a sequence that has room for them."""

    sequence: CachedSequence
    tokens: Sequence[int]
    num_picks: int
    sampling: Sampling


@dataclass(frozen=True)
class Engine:
    """Not thread-safe: a worker calls it from one thread."""

    info: WorkerInfo
    backend: Backend
    cache: SequenceCache
    warm_pages: int  # free pages that keep their memory, to save faulting it in again

    def extend(self, extensions: Sequence[Extension]) -> list[list[Pick]]:
        """Runs one step of the model, and returns each extension's picks."""
        segments = [
            Segment(
                e.tokens, len(e.sequence.tokens), e.sequence.block_table, e.num_picks, e.sampling
            )
            for e in extensions
        ]
        outputs = self.backend.step(segments)
        for extension in extensions:
            extension.sequence.tokens.extend(extension.tokens)
        return [output.picks for output in outputs]

    def return_spare_memory(self) -> None:
        if pages := self.cache.pages.cool(keep=self.warm_pages):
            self.backend.discard_pages(pages)
