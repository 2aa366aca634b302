"""KV pages, as the gateway and every backend count them."""

from dataclasses import dataclass


def pages_for(num_tokens: int, page_size: int) -> int:
    return -(-num_tokens // page_size)


@dataclass(frozen=True)
class Paging:
    """How many of a worker's pages a sequence takes."""

    page_size: int

    def held(self, length: int) -> int:
        """Returns the pages that a sequence of `length` tokens holds between rounds."""
        return pages_for(length, self.page_size)

    def peak(self, start: int, end: int, step: int) -> int:
        """Returns the most pages that it holds at once while it grows from `start` tokens to `end`,
        by up to `step` in a round.
        """
        return self.held(end)
