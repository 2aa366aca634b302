"""Puts a model's layers in groups that share a window. A KV page holds the layers of one group.

The groups have one size, so that all their pages come from one pool, as in vLLM's hybrid KV cache.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

_MOST_PADDING = 0.05  # of the layers


class Place(NamedTuple):
    """Where a layer's keys and values are kept."""

    group: int
    layer: int  # within the group's pages


class KvGroups:
    def __init__(self, layer_windows: Sequence[int]) -> None:
        """A window of 0 is none."""
        counts = Counter(layer_windows)
        self.size = _group_size(counts)  # the layers that a page has room for
        self.windows: list[int] = []  # by group
        self.places: list[Place] = []  # by layer
        latest: dict[int, Place] = {}
        for window in layer_windows:
            place = latest.get(window)
            if place and place.layer + 1 < self.size:
                place = Place(place.group, place.layer + 1)
            else:
                place = Place(len(self.windows), 0)
                self.windows.append(window)
            latest[window] = place
            self.places.append(place)

    def __len__(self) -> int:
        return len(self.windows)


def _group_size(counts: Counter[int]) -> int:
    """Returns the largest size that wastes little, since each group costs the host a block table.

    The layers that see the furthest hold the most pages, so their groups must be full. Gemma 3 4B
    has 5 such layers and 29 others, which makes 7 groups of 5.
    """
    furthest = counts[max(counts, key=lambda window: window or math.inf)]
    return max(
        size
        for size in range(1, furthest + 1)
        if furthest % size == 0
        and sum(-count % size for count in counts.values()) <= _MOST_PADDING * counts.total()
    )
