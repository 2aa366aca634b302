"""Drafts by lookup alone, for a target that has no small sibling."""

import uuid
from collections.abc import Sequence

from draft_service.suffix_index import SuffixLookup
from seedspec.protocol import Draft, ProposeEntry, Refusal, WorkerInfo
from seedspec.seat import Seat
from seedspec_engine.sequences import CachedSequence, CacheLimits, SequenceCache

# It stores no keys or values. Its pages only bound how many tokens it holds.
_LIMITS = CacheLimits(
    vocab_size=2**31,
    context_length=1 << 22,
    page_size=256,
    num_pages=1 << 14,
    lease_seconds=60.0,
    prefix_cache=False,
)


class SuffixDrafter:
    model_seconds = 0.0

    def __init__(self) -> None:
        self.cache = SequenceCache(_LIMITS, grammars=None)
        self.info = WorkerInfo(
            worker_id=uuid.uuid4().hex,
            model="suffix",
            fingerprint_parts={},
            tokenizer_hash="",
            vocab_size=_LIMITS.vocab_size,
            context_length=_LIMITS.context_length,
            page_size=_LIMITS.page_size,
            num_pages=_LIMITS.num_pages,
            seat=Seat(),
        )
        self._lookup = SuffixLookup(shortest_match=2)

    def propose(self, entries: Sequence[ProposeEntry]) -> list[Draft | Refusal]:
        opened = self.cache.open([entry.update for entry in entries])
        return [
            sequence if isinstance(sequence, Refusal) else self._draft(entry, sequence)
            for entry, sequence in zip(entries, opened, strict=True)
        ]

    def return_spare_memory(self) -> None:
        """Its pages have none."""

    def _draft(self, entry: ProposeEntry, sequence: CachedSequence) -> Draft:
        tokens = entry.update.tokens
        room = self.cache.reserve_lookahead(
            sequence, len(sequence.tokens) + len(tokens), entry.num_draft_tokens
        )
        draft = self._lookup.draft(sequence, entry, room)
        sequence.tokens.extend([*tokens, *draft.tokens[:-1]])
        return draft
