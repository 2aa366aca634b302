"""Drafts with a small model that has the target's vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from draft_service.suffix_index import SuffixLookup
from seedspec.grammar import GrammarError
from seedspec.protocol import Draft, Leaf, ProposeEntry, Refusal, RefusalReason
from seedspec_engine.backends.interface import NO_TOKEN, Pick
from seedspec_engine.engine import Engine, Extension
from seedspec_engine.sequences import CachedSequence


@dataclass
class _Growing:
    """A draft, and the step that will add to it."""

    next_step: Extension
    limit: int
    min_confidence: float = 0.0
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)
    leaves: list[Leaf] = field(default_factory=list)

    def add(self, pick: Pick) -> bool:
        """Returns whether the draft goes on."""
        token = pick.token
        if token == NO_TOKEN:
            return False
        self.tokens.append(token)
        if self.next_step.with_confidence:
            reached = self.chances[-1] if self.chances else 1.0
            if pick.runner_up != NO_TOKEN and self.next_step.masks is None:
                chance = reached * pick.runner_up_confidence
                self.leaves.append(Leaf(len(self.chances), pick.runner_up, chance))
            self.chances.append(reached * pick.confidence)
            if self.chances[-1] < self.min_confidence:
                return False
        sequence = self.next_step.sequence
        if len(self.tokens) == self.limit or token in sequence.setup.constraints.end_token_ids:
            return False
        try:
            masks = sequence.masks_after([token])
        except GrammarError:
            return False
        self.next_step = replace(self.next_step, tokens=[token], masks=masks)
        return True


class ModelDrafter:
    """It samples as the request asks, with the request's noise and masks, as the target will."""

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
        return [
            it if isinstance(it, Refusal) else Draft(it.tokens, it.chances, it.leaves)
            for it in drafts
        ]

    def _begin(self, entry: ProposeEntry, sequence: CachedSequence) -> _Growing | Refusal:
        update, wanted = entry.update, entry.num_draft_tokens
        sampling = replace(sequence.setup.sampling, logprobs=None)
        if not wanted:
            return _Growing(Extension(sequence, update.tokens, 0, sampling), 0)
        # The last drafted token is never fed back, so it needs no room.
        length = update.offset + len(update.tokens)
        limit = self._engine.cache.reserve_lookahead(sequence, length, wanted - 1) + 1
        is_free = entry.min_confidence > 0  # to choose the draft's length and source
        if is_free and (copied := self._lookup.draft(sequence, entry, limit)).tokens:
            # One step, with no picks, brings the model's cache along.
            catching_up = Extension(sequence, [*update.tokens, *copied.tokens[:-1]], 0, sampling)
            return _Growing(catching_up, limit, tokens=[*copied.tokens], chances=[*copied.chances])
        try:
            masks = sequence.masks_after(update.tokens)
        except GrammarError as error:
            return Refusal(RefusalReason.GRAMMAR, str(error))
        first_step = Extension(sequence, update.tokens, 1, sampling, masks, with_confidence=is_free)
        return _Growing(first_step, limit, entry.min_confidence)

    def _step(self, drafts: list[_Growing]) -> list[_Growing]:
        """Adds a token to each draft, and returns those that go on."""
        continuing = []
        outputs = self._engine.extend([draft.next_step for draft in drafts])
        for draft, output in zip(drafts, outputs, strict=True):
            if output.picks and draft.add(output.picks[0]):
                continuing.append(draft)
        return continuing
