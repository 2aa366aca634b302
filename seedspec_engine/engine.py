"""A loaded model with its cache of sequences: what a worker is built on."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from seedspec.workers.messages import WorkerInfo
from seedspec_engine.backends.interface import Backend, Pick, Rollout, Segment, SegmentOutput
from seedspec_engine.sequences import CachedSequence, SequenceCache


@dataclass
class Engine:
    """Runs the model on sequences that have room, and notes what they then hold.

    It is not thread-safe: a worker makes one call at a time.
    """

    info: WorkerInfo
    backend: Backend
    cache: SequenceCache
    warm_pages: int  # free pages that keep their memory, to save faulting it in again
    model_seconds: float = 0.0

    def extend(
        self, steps: Sequence[tuple[CachedSequence, Segment]], *, hidden_states: bool = False
    ) -> list[SegmentOutput]:
        """Runs one step of the model."""
        start = time.perf_counter()
        outputs = self.backend.step([segment for _, segment in steps], hidden_states=hidden_states)
        self.model_seconds += time.perf_counter() - start
        for sequence, segment in steps:
            self.cache.note_written(sequence, segment.tokens)
        return outputs

    def roll_out(self, steps: Sequence[tuple[CachedSequence, Rollout]]) -> list[list[Pick]]:
        """Runs the model on its own picks. Each sequence then holds all of them but the last."""
        start = time.perf_counter()
        outputs = self.backend.roll_out([rollout for _, rollout in steps])
        self.model_seconds += time.perf_counter() - start
        for (sequence, rollout), picks in zip(steps, outputs, strict=True):
            fed_back = [pick.token for pick in picks[:-1]]
            self.cache.note_written(sequence, [*rollout.segment.tokens, *fed_back])
        return outputs

    def return_spare_memory(self) -> None:
        if pages := self.cache.pages.cool(keep=self.warm_pages):
            self.backend.discard_pages(pages)
