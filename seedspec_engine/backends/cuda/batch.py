"""A step's rows as the kernels read them: int32 arrays in one buffer, which is one upload."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from seedspec_engine.backends.cuda.leases import Lease
from seedspec_engine.backends.interface import LeafRow, Segment

# A graph is captured for each of these numbers of rows. A longer step is cut into passes. Each is
# a multiple of 4, which keeps the arrays aligned.
BUCKETS = (4, 8, 16, 32, *range(64, 512, 64), *range(512, 1025, 128))
_ARRAYS = 9


def buffer_size(bucket: int) -> int:
    return bucket * _ARRAYS + 1


@dataclass(frozen=True)
class Batch:
    """One pass's rows and tiles, on the device.

    All but the last two have a bucket's length. A tile is a few adjacent rows of one segment.
    """

    tokens: Tensor
    positions: Tensor
    slots: Tensor  # page * page_size + place in the page; -1 for a row that is padding
    copied_pages: Tensor  # or -1
    tile_starts: Tensor  # its first row
    tile_rows: Tensor  # 0 for a tile that is padding
    tile_ends: Tensor  # one past its last row's position
    tile_tables: Tensor  # where its block table starts in `tables`
    tile_last_pages: Tensor  # its last row's page. A leaf's is not the one in the table.
    num_tiles: Tensor  # [1], without the padding
    tables: Tensor

    @staticmethod
    def view(buffer: Tensor, bucket: int, tables: Tensor) -> "Batch":
        bounds = [bucket * count for count in range(1, _ARRAYS + 1)]
        return Batch(*[*buffer[: buffer_size(bucket)].tensor_split(bounds), tables])


class Run(NamedTuple):
    """The rows [begin, end) of a segment, or a leaf in the place of one such row."""

    segment: Segment
    table: Lease
    begin: int
    end: int
    leaf: LeafRow | None = None


def runs_of(segment: Segment, table: Lease) -> Iterator[Run]:
    yield Run(segment, table, 0, len(segment.tokens))
    for leaf in segment.leaves:
        row = leaf.position - segment.start
        yield Run(segment, table, row, row + 1, leaf)


def cut_into_passes(runs: Iterable[Run]) -> Iterator[list[Run]]:
    current, room = list[Run](), BUCKETS[-1]
    for run in runs:
        while run.end - run.begin >= room:
            yield [*current, run._replace(end=run.begin + room)]
            run, current, room = run._replace(begin=run.begin + room), [], BUCKETS[-1]
        if run.begin < run.end:
            current.append(run)
            room -= run.end - run.begin
    if current:
        yield current


@dataclass(frozen=True)
class Layout:
    page_size: int
    tile_rows: int
    table_pages: int  # the most in a block table

    def table_at(self, lease: Lease) -> int:
        return lease.row * self.table_pages

    def lay_out(self, runs: Sequence[Run]) -> tuple[int, NDArray[np.int32]]:
        """Returns one pass's bucket, and the start of its buffer."""
        size, num_rows = self.page_size, 0
        rows: list[int] = []  # 4 for each
        tiles: list[int] = []  # 5 for each
        for segment, lease, begin, end, leaf in runs:
            table, table_at = segment.block_table, self.table_at(lease)
            first, stop = segment.start + begin, segment.start + end
            if leaf:
                tiles += (num_rows, 1, stop, table_at, leaf.page)
                rows += (leaf.token, first, leaf.page * size + first % size)
                rows.append(table[first // size])
            else:
                for start in range(first, stop, self.tile_rows):
                    tile_end = min(start + self.tile_rows, stop)
                    tiles += (num_rows + start - first, tile_end - start, tile_end, table_at)
                    tiles.append(table[(tile_end - 1) // size])
                for at, token in enumerate(segment.tokens[begin:end], first):
                    rows += (token, at, table[at // size] * size + at % size, -1)
            num_rows += end - begin

        bucket = next(bucket for bucket in BUCKETS if bucket >= num_rows)
        buffer, num_tiles = np.zeros(buffer_size(bucket), np.int32), len(tiles) // 5
        arrays, buffer[-1] = buffer[:-1].reshape(_ARRAYS, bucket), num_tiles
        arrays[:4, :num_rows] = np.array(rows, np.int32).reshape(-1, 4).T
        arrays[2:4, num_rows:] = -1
        arrays[4:, :num_tiles] = np.array(tiles, np.int32).reshape(-1, 5).T
        return bucket, buffer
