"""A worker's cache of sequences: which tokens it holds, and in which pages.

The gateway owns the truth. Anything here may be dropped, at the cost of a prefill.
"""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from seedspec.grammar import GrammarCompiler
from seedspec.protocol import (
    Refusal,
    RefusalReason,
    Sampling,
    SequenceSetup,
    SequenceUpdate,
    pages_for,
)
from seedspec.token_log import TokenLog
from seedspec_engine.backends.interface import Masks
from seedspec_engine.masking import Masker
from seedspec_engine.pages import PageAllocator

_FLOAT32_MAX = 3.4028234663852886e38


@dataclass(eq=False)
class CachedSequence:
    setup: SequenceSetup
    masker: Masker
    tokens: TokenLog = field(default_factory=TokenLog)  # those whose keys and values are stored
    block_table: list[int] = field(default_factory=list)
    renewed_at: float = 0.0

    def masks_after(self, new_tokens: Sequence[int], draft: Sequence[int] = ()) -> Masks | None:
        """Masker.masks once `new_tokens` are added, or None if nothing is masked there."""
        if not self.masker.is_active(len(self.tokens) + len(new_tokens) - self.setup.prompt_length):
            return None
        return self.masker.masks([*self.tokens[:], *new_tokens][self.setup.prompt_length :], draft)


@dataclass(frozen=True)
class CacheLimits:
    vocab_size: int
    context_length: int
    page_size: int
    num_pages: int
    lease_seconds: float


class SequenceCache:
    def __init__(self, limits: CacheLimits, grammars: GrammarCompiler) -> None:
        self._grammars = grammars
        self.limits = limits
        self.pages = PageAllocator(limits.num_pages)
        self._sequences: dict[str, CachedSequence] = {}

    def __len__(self) -> int:
        return len(self._sequences)

    def open(self, updates: Sequence[SequenceUpdate]) -> list[CachedSequence | Refusal]:
        """Truncates each sequence to its update's offset, and finds room for the new tokens."""
        opened: list[CachedSequence | Refusal] = []
        seen: set[str] = set()
        for update in updates:
            problem = "it is in the batch twice" if update.sequence_id in seen else None
            seen.add(update.sequence_id)
            if problem := problem or self._problem_with(update):
                opened.append(Refusal(RefusalReason.FAILED, f"malformed entry: {problem}"))
            else:
                opened.append(self._open(update))
        return opened

    def reserve_lookahead(self, sequence: CachedSequence, length: int, wanted: int) -> int:
        """Finds room for up to `wanted` drafted tokens after `length`, and returns how many."""
        slots = (len(sequence.block_table) + self.pages.num_free) * self.limits.page_size
        granted = min(wanted, min(slots, self.limits.context_length) - length)
        self._resize(sequence, length + granted)
        return granted

    def truncate(self, sequence: CachedSequence, length: int) -> None:
        """Rolls back to `length` tokens, and frees the pages beyond."""
        sequence.tokens.truncate(length)
        self._resize(sequence, len(sequence.tokens))

    def release(self, sequence_ids: Iterable[str]) -> None:
        for sequence_id in sequence_ids:
            if sequence := self._sequences.pop(sequence_id, None):
                self.truncate(sequence, 0)

    def renew(self, sequence_ids: Iterable[str]) -> None:
        now = time.monotonic()
        for sequence_id in sequence_ids:
            if sequence := self._sequences.get(sequence_id):
                sequence.renewed_at = now

    def expire(self) -> None:
        """Drops the sequences whose leases have run out, so that a dead gateway leaks nothing."""
        horizon = time.monotonic() - self.limits.lease_seconds
        self.release([key for key, held in self._sequences.items() if held.renewed_at < horizon])

    def _open(self, update: SequenceUpdate) -> CachedSequence | Refusal:
        sequence, setup = self._sequences.get(update.sequence_id), update.setup
        if setup and update.offset == 0 and not (sequence and sequence.setup == setup):
            self.release([update.sequence_id])
            masker = Masker(setup.constraints, self.limits.vocab_size, self._grammars)
            sequence = self._sequences[update.sequence_id] = CachedSequence(setup, masker)
        if (
            sequence is None
            or update.offset > len(sequence.tokens)
            or update.prefix_hash != sequence.tokens.prefix_hash(update.offset)
        ):
            self.release([update.sequence_id])
            return Refusal(RefusalReason.UNKNOWN_SEQUENCE, "the tokens before offset are not held")

        self.truncate(sequence, update.offset)
        if not sequence.masker.ready:
            return Refusal(RefusalReason.NOT_READY, "its grammar is being compiled")
        length = update.offset + len(update.tokens)
        needed = pages_for(length, self.limits.page_size) - len(sequence.block_table)
        if needed > self.pages.num_free:
            message = f"{needed} more pages are needed, and {self.pages.num_free} are free"
            return Refusal(RefusalReason.NO_ROOM, message)
        self._resize(sequence, length)
        return sequence

    def _resize(self, sequence: CachedSequence, length: int) -> None:
        table, count = sequence.block_table, pages_for(length, self.limits.page_size)
        self.pages.free(table[count:])
        table[count:] = []
        table += self.pages.allocate(count - len(table))

    def _problem_with(self, update: SequenceUpdate) -> str | None:
        """A backend rejects a whole step for one bad segment, so none may get that far."""
        limits = self.limits
        if not update.tokens:
            return "it has no tokens"
        if not 0 <= min(update.tokens) <= max(update.tokens) < limits.vocab_size:
            return f"a token id is outside the vocabulary of {limits.vocab_size}"
        if update.offset + len(update.tokens) > limits.context_length:
            return f"it runs past the context of {limits.context_length} tokens"
        if update.setup is None:
            return "offset is 0, but there is no setup" if update.offset == 0 else None
        if update.setup.prompt_length >= 2**31:
            return "its prompt length is out of range"
        sampling, constraints = update.setup.sampling, update.setup.constraints
        named = [*constraints.end_token_ids, *(token for token, _ in sampling.logit_bias)]
        if not _in_range(sampling) or max(named, default=0) >= limits.vocab_size:
            return "a sampling parameter is out of range"
        return None


def _in_range(sampling: Sampling) -> bool:
    return (
        0 <= sampling.temperature <= _FLOAT32_MAX
        and 0 <= sampling.top_k < 2**31
        and 0 <= sampling.top_p <= 1
        and 0 <= sampling.min_p <= 1
        and 0 <= (sampling.logprobs or 0) < 2**31
        and 0 < sampling.repetition_penalty <= _FLOAT32_MAX
    )
