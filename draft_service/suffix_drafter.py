"""Drafts by lookup alone, for a target that has no small sibling."""

from collections.abc import Sequence

from draft_service.suffix_index import SuffixLookup
from draft_service.without_kv import DrafterWithoutKv
from seedspec.workers.messages import Draft, ProposeEntry, Refusal
from seedspec_engine.sequences import CachedSequence


class SuffixDrafter(DrafterWithoutKv):
    def __init__(self) -> None:
        super().__init__("suffix", vocab_size=2**31)
        self._lookup = SuffixLookup(shortest_match=2)

    def propose(self, entries: Sequence[ProposeEntry]) -> list[Draft | Refusal]:
        opened = self.cache.open([entry.update for entry in entries])
        return [
            sequence if isinstance(sequence, Refusal) else self._draft(entry, sequence)
            for entry, sequence in zip(entries, opened, strict=True)
        ]

    def _draft(self, entry: ProposeEntry, sequence: CachedSequence) -> Draft:
        room = self._reserve(entry, sequence, entry.num_draft_tokens)
        draft = self._lookup.draft(sequence, entry, room)
        sequence.tokens.extend([*entry.update.tokens, *draft.tokens[:-1]])
        return draft
