"""A step's rows as the kernels read them: int32 arrays in one buffer, which is one upload."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from seedspec.paging import pages_for
from seedspec_engine.backends.interface import Segment

# A graph is captured for each of these numbers of rows. A longer step is cut into passes. Each is
# a multiple of 4, which keeps the arrays aligned.
BUCKETS = (4, 8, 16, 32, *range(64, 512, 64), *range(512, 1025, 128))
_ARRAYS = 8


@dataclass(frozen=True)
class Batch:
    """All but `pages` have a bucket's length. A tile is a few adjacent rows of one segment."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor  # page * page_size + place in the page; -1 for a row that is padding
    forked_pages: Tensor  # or -1
    tile_starts: Tensor  # its first row
    tile_rows: Tensor  # 0 for a tile that is padding
    tile_ends: Tensor  # one past its last row's position
    tile_tables: Tensor  # where its block table starts in `pages`
    pages: Tensor

    @staticmethod
    def view(buffer: Tensor, bucket: int) -> "Batch":
        return Batch(*buffer.tensor_split([bucket * count for count in range(1, _ARRAYS + 1)]))


@dataclass(frozen=True, slots=True)
class Piece:
    """The rows [begin, end) of a segment."""

    segment: Segment
    begin: int
    end: int


def cut_into_passes(segments: Sequence[Segment]) -> Iterator[list[Piece]]:
    pieces, room = [], BUCKETS[-1]
    for segment in segments:
        begin = 0
        while begin < len(segment.tokens):
            end = min(len(segment.tokens), begin + room)
            pieces.append(Piece(segment, begin, end))
            begin, room = end, room - (end - begin)
            if not room:
                yield pieces
                pieces, room = [], BUCKETS[-1]
    if pieces:
        yield pieces


@dataclass(frozen=True)
class Layout:
    page_size: int
    tile_rows: int
    table_pages: int  # the most in a block table

    @property
    def buffer_size(self) -> int:
        return BUCKETS[-1] * (_ARRAYS + self.table_pages)

    def lay_out(self, pieces: Sequence[Piece]) -> tuple[int, NDArray[np.int32]]:
        """One pass: its bucket, and the start of the buffer."""
        size = self.page_size
        rows: list[tuple[int, int, int, int]] = []
        tiles: list[tuple[int, int, int, int]] = []
        pages: list[int] = []
        for piece in pieces:
            segment, table = piece.segment, piece.segment.block_table
            first, end = segment.start + piece.begin, segment.start + piece.end
            for start in range(first, end, self.tile_rows):
                count = min(self.tile_rows, end - start)
                tiles.append((len(rows) + start - first, count, start + count, len(pages)))
            fork = -1 if segment.forked_page is None else segment.forked_page
            for at, token in enumerate(segment.tokens[piece.begin : piece.end], first):
                slot = table[at // size] * size + at % size
                rows.append((token, at, slot, fork if at == segment.start else -1))
            pages += table[: pages_for(end, size)]

        bucket = next(bucket for bucket in BUCKETS if bucket >= len(rows))
        rows += [(0, 0, -1, -1)] * (bucket - len(rows))
        tiles += [(0, 0, 0, 0)] * (bucket - len(tiles))
        parts = [np.array(rows, np.int32).T, np.array(tiles, np.int32).T, np.array(pages, np.int32)]
        return bucket, np.concatenate([part.ravel() for part in parts])
