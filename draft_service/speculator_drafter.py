"""Drafts with an MLP speculator, from the target's hidden state."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from draft_service.drafts import NO_ROOM, DraftBuilder, sampling_for, stream_for
from draft_service.without_kv import DrafterWithoutKv
from seedspec.workers.messages import (
    HIDDEN_VALUE_BYTES,
    Draft,
    ProposeEntry,
    Refusal,
    RefusalReason,
)
from seedspec_engine.backends.interface import NO_TOKEN, Anchor, Pick, PickContext
from seedspec_engine.hidden_states import decode_state
from seedspec_engine.loading import LoadedSpeculator
from seedspec_engine.sequences import CachedSequence


@dataclass(frozen=True)
class _Job:
    sequence: CachedSequence
    anchor: Anchor
    length: int


class SpeculatorDrafter(DrafterWithoutKv):
    """Drafts with an MLP speculator.

    All of a batch's stages are one call to the backend. With no tokenizer, it masks nothing.
    """

    def __init__(self, speculator: LoadedSpeculator) -> None:
        shape = speculator.shape
        super().__init__(speculator.config.model, shape.vocab_size)
        self.speculator = speculator
        self.info = replace(
            self.info,
            fingerprint_parts=speculator.fingerprint_parts,
            processors=speculator.processors,
            hidden_size=shape.hidden_size,
            embedding_rows=shape.vocab_size,
            wants_hidden_state=True,
            max_draft_tokens=shape.num_stages,
        )

    def propose(self, entries: Sequence[ProposeEntry]) -> list[Draft | Refusal]:
        opened = self.cache.open([entry.update for entry in entries])
        plans = [
            sequence if isinstance(sequence, Refusal) else self._plan(entry, sequence)
            for entry, sequence in zip(entries, opened, strict=True)
        ]
        picks = iter(self._speculate([plan for plan in plans if isinstance(plan, _Job)]))
        return [_finish(plan, next(picks)) if isinstance(plan, _Job) else plan for plan in plans]

    def _plan(self, entry: ProposeEntry, sequence: CachedSequence) -> _Job | Draft | Refusal:
        wanted = min(entry.num_draft_tokens, self.info.max_draft_tokens)
        if wanted and len(entry.hidden_state) != HIDDEN_VALUE_BYTES * self.info.hidden_size:
            problem = f"its hidden state is not {self.info.hidden_size} values"
            return Refusal(RefusalReason.FAILED, f"malformed entry: {problem}")
        room = self._reserve(entry, sequence, wanted)
        if entry.with_proposals and room < wanted:
            return NO_ROOM
        sequence.tokens.extend(entry.update.tokens)
        if not room:
            return Draft()
        sampling = sampling_for(entry, sequence.setup.sampling)
        context = PickContext(
            history=sequence.tokens,
            prompt_length=sequence.setup.prompt_length,
            with_confidence=entry.is_adaptive,
            stream=stream_for(entry),
        )
        state, last = decode_state(entry.hidden_state), entry.update.tokens[-1]
        anchor = Anchor(state, last, len(sequence.tokens), sampling, context, sequence.slot)
        return _Job(sequence, anchor, room)

    def _speculate(self, jobs: Sequence[_Job]) -> list[list[Pick]]:
        if not jobs:
            return []
        start = time.perf_counter()
        picks = self.speculator.backend.speculate(
            [job.anchor for job in jobs], max(job.length for job in jobs)
        )
        self.model_seconds += time.perf_counter() - start
        return picks


def _finish(job: _Job, picks: Sequence[Pick]) -> Draft:
    """Turns a job's picks into its draft, whole.

    Its stages have all run, so it is for the gateway to drop those that are not worth a row.
    """
    draft = DraftBuilder()
    for pick in takewhile(lambda pick: pick.token != NO_TOKEN, picks[: job.length]):
        draft.add(pick, with_leaf=True)
    job.sequence.slot.num_unchanged = job.anchor.position
    job.sequence.tokens.extend(draft.tokens[:-1])
    return draft.build()
