"""Which KV pages are free."""


class PageAllocator:
    """Hands out the most recently freed pages first, since memory already backs those."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._warm: list[int] = []  # free, and backed by memory
        self._cold: list[int] = []  # free, and discarded
        self._untouched = 0  # pages from here on have never been used

    @property
    def num_free(self) -> int:
        return len(self._warm) + len(self._cold) + self.num_pages - self._untouched

    def allocate(self, count: int) -> list[int]:
        if count > self.num_free:
            raise ValueError(f"{count} pages were asked for, and {self.num_free} are free")
        return [self._take() for _ in range(count)]

    def free(self, pages: list[int]) -> None:
        self._warm += pages

    def cool(self, keep: int) -> list[int]:
        """Returns the free pages whose memory should be given back: all but the latest `keep`."""
        surplus = self._warm[: max(len(self._warm) - keep, 0)]
        del self._warm[: len(surplus)]
        self._cold += surplus
        return surplus

    def _take(self) -> int:
        if reusable := self._warm or self._cold:
            return reusable.pop()
        self._untouched += 1
        return self._untouched - 1
