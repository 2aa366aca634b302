"""What the drafters without keys and values share: a cache that holds only tokens."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence

from seedspec.workers.messages import Draft, ProposeEntry, Refusal, WorkerInfo
from seedspec.workers.processors import Processors
from seedspec_engine.sequences import CachedSequence, CacheLimits, SequenceCache

# Its pages only bound how many tokens it holds.
_PAGE_SIZE = 256
_NUM_PAGES = 1 << 14


class DrafterWithoutKv(ABC):
    def __init__(self, name: str, vocab_size: int) -> None:
        capacity = _PAGE_SIZE * _NUM_PAGES
        limits = CacheLimits(
            vocab_size, capacity, _PAGE_SIZE, _NUM_PAGES, lease_seconds=60.0, prefix_cache=False
        )
        self.cache = SequenceCache(limits, grammars=None)
        self.model_seconds = 0.0
        self.info = WorkerInfo(
            worker_id=uuid.uuid4().hex,
            model=name,
            fingerprint_parts={},
            tokenizer_hash="",
            vocab_size=vocab_size,
            context_length=capacity,
            page_size=_PAGE_SIZE,
            num_pages=_NUM_PAGES,
            processors=Processors(),
        )

    @abstractmethod
    def propose(self, entries: Sequence[ProposeEntry]) -> list[Draft | Refusal]:
        """Afterwards each sequence holds its entry's tokens, and all of its draft but the last."""

    def return_spare_memory(self) -> None:  # noqa: B027 - it is not for subclasses
        """Does nothing: its pages only count tokens, and have no memory behind them."""

    def _reserve(self, entry: ProposeEntry, sequence: CachedSequence, wanted: int) -> int:
        """Returns how many of the `wanted` drafted tokens there is room for."""
        length = entry.update.offset + len(entry.update.tokens)
        return self.cache.reserve_lookahead(sequence, length, wanted)
