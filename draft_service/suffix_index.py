"""Guesses that a sequence will go on as it did the last time that it ended like this."""

from collections import defaultdict
from weakref import WeakKeyDictionary

from seedspec.workers.messages import Draft, ProposeEntry
from seedspec_engine.sequences import CachedSequence

_CANDIDATES = 16  # of the places where the last two tokens stood, how many of the latest to try
_LONGEST_MATCH = 32
_DOUBT = 3  # a match of this length is right half the time


class SuffixIndex:
    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._after: defaultdict[tuple[int, int], list[int]] = defaultdict(list)

    def extend(self, new_tokens: list[int]) -> None:
        tokens = self.tokens
        for token in new_tokens:
            if len(tokens) >= 2:
                self._after[tokens[-2], tokens[-1]].append(len(tokens))
            tokens.append(token)

    def draft(self, shortest_match: int, limit: int, min_confidence: float) -> Draft:
        tokens = self.tokens
        places = self._after.get((tokens[-2], tokens[-1]), []) if len(tokens) >= 2 else []
        match, place = max(((self._match_at(p), p) for p in places[-_CANDIDATES:]), default=(0, 0))
        if match < shortest_match:
            return Draft()
        draft: list[int] = []
        chances = []
        confidence, period = 1.0, len(tokens) - place
        while len(draft) < limit and confidence >= min_confidence:
            confidence *= (match + len(draft)) / (match + len(draft) + _DOUBT)
            draft.append(tokens[place + len(draft) % period])
            chances.append(confidence)
        return Draft(draft, chances if min_confidence else ())

    def _match_at(self, place: int) -> int:
        tokens, length = self.tokens, 2
        while (
            length < min(place, _LONGEST_MATCH)
            and tokens[place - length - 1] == tokens[-length - 1]
        ):
            length += 1
        return length


class SuffixLookup:
    """An index for each sequence, for as long as the worker's cache holds the sequence."""

    def __init__(self, shortest_match: int) -> None:
        self._shortest_match = shortest_match
        self._indices: WeakKeyDictionary[CachedSequence, SuffixIndex] = WeakKeyDictionary()

    def draft(self, sequence: CachedSequence, entry: ProposeEntry, limit: int) -> Draft:
        """Returns what followed the longest earlier match of the sequence's end.

        The sequence has been opened for the entry, and not yet extended.
        """
        index = self._indices.get(sequence)
        if index is None or len(index.tokens) > len(sequence.tokens):
            index = self._indices[sequence] = SuffixIndex()
        index.extend([*sequence.tokens[len(index.tokens) :], *entry.update.tokens])
        return index.draft(self._shortest_match, limit, entry.min_confidence)
