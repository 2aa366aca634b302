"""Logprobs in arrays. Each takes 8 bytes there, and 130 as an object."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

from seedspec.model.token_bytes import TokenBytes
from seedspec.types import TokenLogprobs, TopLogprob


def bytes_a_token(num_top: int) -> int:
    """Returns what the arrays take for a token that has so many of the likeliest."""
    return 12 + 8 * num_top


class LogprobArrays(Sequence[TokenLogprobs]):
    """Some tokens' logprobs. They are float32 on the wire too, so no bit is lost."""

    __slots__ = ("_ends", "_top_ids", "_top_values", "token_bytes", "token_ids", "values")

    def __init__(self, token_bytes: TokenBytes, entries: Iterable[TokenLogprobs] = ()) -> None:
        self.token_bytes = token_bytes
        self.token_ids, self.values = array("I"), array("f")
        self._top_ids, self._top_values = array("I"), array("f")
        self._ends = array("I")  # of each token's likeliest
        self.extend(entries)

    @property
    def num_bytes(self) -> int:
        return bytes_a_token(0) * len(self.token_ids) + 8 * len(self._top_ids)

    def extend(self, entries: Iterable[TokenLogprobs]) -> None:
        for entry in entries:
            self.token_ids.append(entry.token_id)
            self.values.append(entry.logprob)
            if entry.top:
                ids, values, _ = zip(*entry.top, strict=True)
                self._top_ids.extend(ids)
                self._top_values.extend(values)
            self._ends.append(len(self._top_ids))

    def concatenate(self, other: "LogprobArrays") -> None:
        start = len(self._top_ids)
        self._ends.extend([start + end for end in other._ends])
        self.token_ids += other.token_ids
        self.values += other.values
        self._top_ids += other._top_ids
        self._top_values += other._top_values

    def without_top(self) -> "LogprobArrays":
        own = LogprobArrays(self.token_bytes)
        own.token_ids, own.values = self.token_ids, self.values
        own._ends = array("I", [0]) * len(self)
        return own

    def top(self, index: int) -> Iterator[tuple[int, float]]:
        """Returns the ids and logprobs of the likeliest tokens at one position."""
        span = slice(self._ends[index - 1] if index else 0, self._ends[index])
        return zip(self._top_ids[span], self._top_values[span], strict=True)

    def __len__(self) -> int:
        return len(self.token_ids)

    def __iter__(self) -> Iterator[TokenLogprobs]:
        return map(self._entry, range(len(self)))

    @overload
    def __getitem__(self, at: int) -> TokenLogprobs: ...

    @overload
    def __getitem__(self, at: slice) -> list[TokenLogprobs]: ...

    def __getitem__(self, at: int | slice) -> TokenLogprobs | list[TokenLogprobs]:
        indices = range(len(self))[at]
        return self._entry(indices) if isinstance(indices, int) else [*map(self._entry, indices)]

    def _entry(self, index: int) -> TokenLogprobs:
        table, token = self.token_bytes, self.token_ids[index]
        top = [TopLogprob(other, value, table[other]) for other, value in self.top(index)]
        return TokenLogprobs(token, self.values[index], tuple(top), table[token])


def arrays_in(*logprobs: Sequence[TokenLogprobs]) -> list[LogprobArrays]:
    """Returns those of a piece's logprobs that it has. The gateway makes no other kind."""
    return [each for each in logprobs if type(each) is LogprobArrays]
