"""Drafts with a small model that has the target's vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from seedspec.protocol import ProposeEntry, Refusal
from seedspec_engine.backends.interface import NO_TOKEN
from seedspec_engine.engine import Engine, Extension
from seedspec_engine.sequences import CachedSequence


@dataclass
class _Draft:
    next_step: Extension
    limit: int
    tokens: list[int] = field(default_factory=list)


class ModelDrafter:
    """It samples as the request asks, with the request's noise, just as the target will."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def propose(self, entries: Sequence[ProposeEntry]) -> list[list[int] | Refusal]:
        opened = self._engine.cache.open([entry.update for entry in entries])
        drafts = [
            sequence if isinstance(sequence, Refusal) else self._begin(entry, sequence)
            for entry, sequence in zip(entries, opened, strict=True)
        ]
        active = [draft for draft in drafts if isinstance(draft, _Draft)]
        while active:
            active = self._step(active)
        return [draft if isinstance(draft, Refusal) else draft.tokens for draft in drafts]

    def _begin(self, entry: ProposeEntry, sequence: CachedSequence) -> _Draft:
        update, limit = entry.update, entry.num_draft_tokens
        if limit:  # the last drafted token is never fed back, so it needs no room
            length = update.offset + len(update.tokens)
            limit = self._engine.cache.reserve_lookahead(sequence, length, limit - 1) + 1
        sampling = replace(sequence.setup.sampling, logprobs=None)
        return _Draft(Extension(sequence, update.tokens, min(limit, 1), sampling), limit)

    def _step(self, drafts: list[_Draft]) -> list[_Draft]:
        """Adds a token to each draft, and returns those that go on."""
        continuing = []
        all_picks = self._engine.extend([draft.next_step for draft in drafts])
        for draft, picks in zip(drafts, all_picks, strict=True):
            if picks and picks[0].token != NO_TOKEN:
                draft.tokens.append(picks[0].token)
                if len(draft.tokens) < draft.limit:
                    draft.next_step = replace(draft.next_step, tokens=draft.tokens[-1:])
                    continuing.append(draft)
        return continuing
