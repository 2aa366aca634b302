"""Columns of values, and ragged lists, to and from protobuf's repeated fields."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, TypeVar

from seedspec.errors import SeedspecError
from seedspec.v1 import worker_pb2 as pb

_T = TypeVar("_T")


class PackingError(SeedspecError):
    """A round's arrays don't fit together."""


def rows(make: Callable[..., _T], *columns: Sequence[Any]) -> list[_T]:
    """Makes one value of each row of the columns."""
    if len(set(map(len, columns))) > 1:
        raise PackingError("a round's arrays differ in length")
    return list(map(make, *columns))


def pack_column(values: list[_T]) -> list[_T] | None:
    """Leaves out a column that holds nothing but defaults."""
    return values if any(values) else None


def unpack_column(values: Sequence[_T], count: int, default: _T) -> Sequence[_T]:
    return values[:] or [default] * count


def pack_lists(lists: Sequence[Sequence[int]]) -> pb.Lists | None:
    """Leaves out lists that are all empty."""
    if not any(lists):
        return None
    return pb.Lists(lengths=list(map(len, lists)), values=flatten(lists))


def unpack_lists(lists: pb.Lists, count: int) -> Sequence[Sequence[int]]:
    return split(lists.values[:], lists.lengths, count)


def flatten(lists: Iterable[Iterable[_T]]) -> list[_T]:
    return list(chain.from_iterable(lists))


def split(values: Sequence[_T], lengths: Sequence[int], count: int) -> Sequence[Sequence[_T]]:
    """Cuts `values` into `count` lists. With no lengths, they are all empty."""
    if not (values or lengths):
        return [()] * count
    ends = [0, *accumulate(lengths[:])]
    if len(lengths) != count or ends[-1] != len(values):
        raise PackingError("a round's lists do not match their lengths")
    return [values[start:end] for start, end in pairwise(ends)]
