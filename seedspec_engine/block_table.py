"""The pages that one sequence holds, in each group of layers."""

from collections.abc import Sequence

from seedspec.workers.paging import Paging, first_page_seen
from seedspec.workers.policies import STARTING_POLICY, PolicyId
from seedspec_engine.pages import PageAllocator


class BlockTable:
    """A sequence's pages, as `Segment.block_table` lists them.

    It holds those that a row at `floor` or later can see. An entry behind a window keeps its
    number, so that backends need no telling, but the page may by now be another sequence's.
    """

    __slots__ = ("_allocator", "_paging", "floor", "pages", "policy")

    def __init__(
        self, paging: Paging, allocator: PageAllocator, policy: PolicyId = STARTING_POLICY
    ) -> None:
        self._paging, self._allocator = paging, allocator
        self.policy = policy  # it shares pages with no other's
        self.pages: list[int] = []  # for each page's worth of tokens, one for each group
        self.floor = 0

    def lacks(self, length: int) -> int:
        """Returns how many more pages `length` tokens need."""
        return self._paging.table_size(length) - len(self.pages)

    def resize(self, length: int) -> None:
        """Takes or frees pages at the end, to fit `length` tokens. It must reach that far back."""
        if self.floor and not length:
            self._clear()
        elif (lacking := self.lacks(length)) > 0:
            self.pages += self._allocator.allocate(lacking)
        elif lacking:
            self._allocator.free(self.pages[lacking:])
            del self.pages[lacking:]

    def reaches(self, length: int) -> bool:
        """Returns whether it can be rolled back to `length` tokens, and go on from there."""
        return not 0 < length < self.floor or self._firsts(length) == self._firsts(self.floor)

    def slide(self, floor: int) -> int:
        """Gives back the pages that no row from `floor` on can see, and returns how many."""
        if floor <= self.floor:
            return 0
        firsts, stops, self.floor = self._firsts(self.floor), self._firsts(floor), floor
        if firsts == stops:
            return 0
        behind = self._between(firsts, stops)
        self._allocator.free(behind[::-1])  # so that the earliest is the first to be evicted
        return len(behind)

    def publish(self, index: int, key: bytes) -> None:
        """Offers each group's page `index` to other sequences."""
        groups = self._paging.num_groups
        for group in range(groups):
            self._allocator.publish(self.pages[index * groups + group], (key, group, self.policy))

    def adopt(self, keys: Sequence[bytes]) -> None:
        """Fills an empty table with published pages: those that a row after them all can see."""
        self.floor = len(keys) * self._paging.page_size
        firsts, share = self._firsts(self.floor), self._allocator.share
        self.pages += [
            share((key, group, self.policy)) if index >= first else 0
            for index, key in enumerate(keys)
            for group, first in enumerate(firsts)
        ]

    def _clear(self) -> None:
        firsts = self._firsts(self.floor)
        self._allocator.free(self._between(firsts, [len(self.pages) // len(firsts)] * len(firsts)))
        self.pages.clear()
        self.floor = 0

    def _firsts(self, position: int) -> list[int]:
        """Returns, for each group, the index of the first page that a row at `position` sees."""
        size = self._paging.page_size
        return [first_page_seen(position, window, size) for window in self._paging.group_windows]

    def _between(self, firsts: Sequence[int], stops: Sequence[int]) -> list[int]:
        """Returns each group's pages from its first to its stop, in order of position."""
        groups = len(firsts)
        entries = (
            index * groups + group
            for group, span in enumerate(zip(firsts, stops, strict=True))
            for index in range(*span)
        )
        return [self.pages[entry] for entry in sorted(entries)]
