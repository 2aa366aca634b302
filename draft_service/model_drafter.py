"""Drafts with a small model that has the target's vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from draft_service.drafts import NO_ROOM, DraftBuilder, sampling_for, stream_for
from draft_service.suffix_index import SuffixLookup
from seedspec.grammar import GrammarError
from seedspec.protocol import Draft, ProposeEntry, Refusal, RefusalReason
from seedspec_engine.backends.interface import NO_TOKEN, Pick
from seedspec_engine.engine import Engine, Extension
from seedspec_engine.sequences import CachedSequence


@dataclass
class _Growing:
    """A draft, and the step that will add to it."""

    draft: DraftBuilder
    next_step: Extension
    limit: int = 0
    min_confidence: float = 0.0

    def add(self, pick: Pick) -> bool:
        """Returns whether the draft goes on."""
        token, draft, sequence = pick.token, self.draft, self.next_step.sequence
        if token == NO_TOKEN:
            return False
        draft.add(pick, with_leaf=self.next_step.masks is None)
        is_end = token in sequence.setup.constraints.end_token_ids
        if is_end or len(draft.tokens) == self.limit or draft.chance < self.min_confidence:
            return False
        try:
            masks = sequence.masks_after([token])
        except GrammarError:
            return False
        self.next_step = replace(self.next_step, tokens=[token], masks=masks)
        return True


class ModelDrafter:
    """It samples as the request asks, and with the request's masks, as the target will."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lookup = SuffixLookup(shortest_match=8)  # on a shorter one, the model guesses better

    def propose(self, entries: Sequence[ProposeEntry]) -> list[Draft | Refusal]:
        opened = self._engine.cache.open([entry.update for entry in entries])
        drafts = [
            sequence if isinstance(sequence, Refusal) else self._begin(entry, sequence)
            for entry, sequence in zip(entries, opened, strict=True)
        ]
        active = [draft for draft in drafts if isinstance(draft, _Growing)]
        while active:
            active = self._step(active)
        return [it if isinstance(it, Refusal) else it.draft.build() for it in drafts]

    def _begin(self, entry: ProposeEntry, sequence: CachedSequence) -> _Growing | Refusal:
        update, wanted = entry.update, entry.num_draft_tokens
        sampling = sampling_for(entry, sequence.setup.sampling)
        if not wanted:
            return _Growing(DraftBuilder(), Extension(sequence, update.tokens, 0, sampling))
        # The last drafted token is never fed back, so it needs no room.
        length = update.offset + len(update.tokens)
        limit = self._engine.cache.reserve_lookahead(sequence, length, wanted - 1) + 1
        if entry.with_proposals and limit < wanted:
            return NO_ROOM
        if entry.is_free and (copied := self._lookup.draft(sequence, entry, limit)).tokens:
            # One step, with no picks, brings the model's cache along.
            catching_up = Extension(sequence, [*update.tokens, *copied.tokens[:-1]], 0, sampling)
            return _Growing(DraftBuilder([*copied.tokens], [*copied.chances]), catching_up)
        try:
            masks = sequence.masks_after(update.tokens)
        except GrammarError as error:
            return Refusal(RefusalReason.GRAMMAR, str(error))
        first_step = Extension(
            sequence,
            update.tokens,
            1,
            sampling,
            masks,
            with_confidence=entry.is_free,
            stream=stream_for(entry),
        )
        return _Growing(DraftBuilder(), first_step, limit, entry.min_confidence)

    def _step(self, drafts: list[_Growing]) -> list[_Growing]:
        """Adds a token to each draft, and returns those that go on."""
        continuing = []
        outputs = self._engine.extend([draft.next_step for draft in drafts])
        for draft, output in zip(drafts, outputs, strict=True):
            if output.own.picks and draft.add(output.own.picks[0]):
                continuing.append(draft)
        return continuing
