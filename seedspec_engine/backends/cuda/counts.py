"""How often each token is in a sequence, for penalties. The counts stay on the device."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from seedspec_engine.backends.cuda.device import Device
from seedspec_engine.backends.cuda.leases import Lease, Lender
from seedspec_engine.backends.interface import PickContext


class Tally(Lease):
    """A lease on a row of counts, and what was counted there, so that it can be taken back."""

    def __init__(self) -> None:
        self.tokens, self.prompt_length = array("i"), 0


@dataclass(eq=False, slots=True)
class Past:
    """The tokens that all of a segment's picks follow: `start` of the history, then `tokens`."""

    tally: Tally
    context: PickContext
    start: int
    tokens: Sequence[int] = ()

    @property
    def length(self) -> int:
        return self.start + len(self.tokens)

    def tokens_from(self, first: int) -> list[int]:
        history = self.context.history[first : self.start] if first < self.start else ()
        return [*history, *self.tokens[max(first - self.start, 0) :]]


class Counts:
    def __init__(self, num_rows: int, vocab_size: int, device: Device) -> None:
        self._lender, self._vocab_size, self._device = Lender(num_rows), vocab_size, device
        size, location = (num_rows, vocab_size), device.location
        self.replied = torch.empty(size, dtype=torch.int32, device=location)
        self.prompted = torch.empty(size, dtype=torch.int8, device=location)  # 0 or 1

    def update(self, pasts: Iterable[Past]) -> None:
        """Makes each one's row count it, from the tokens that have changed. They are distinct, and
        no more than the rows. Raises ValueError for a token that does not exist.
        """
        changes = [(past, *self._change(past)) for past in pasts]
        cleared: list[int] = []
        prompted: list[int] = []
        replied: list[int] = []
        withdrawn: list[int] = []
        for past, kept, added in changes:
            tally, prompt_length = past.tally, past.context.prompt_length
            offset, in_prompt = tally.row * self._vocab_size, max(prompt_length - kept, 0)
            if kept:
                withdrawn += [offset + token for token in tally.tokens[kept:]]
            else:
                cleared.append(tally.row)
            prompted += [offset + token for token in added[:in_prompt]]
            replied += [offset + token for token in added[in_prompt:]]
            tally.tokens[kept:] = added
            tally.num_valid, tally.prompt_length = len(tally.tokens), prompt_length

        upload = self._device.upload
        if cleared:
            rows = upload(np.array(cleared))
            self.replied.index_fill_(0, rows, 0)
            self.prompted.index_fill_(0, rows, 0)
        if prompted:
            self.prompted.view(-1).index_fill_(0, upload(np.array(prompted)), 1)
        if replied or withdrawn:
            amounts = np.repeat(np.array([1, -1], np.int32), [len(replied), len(withdrawn)])
            places = upload(np.array(replied + withdrawn))
            self.replied.view(-1).index_add_(0, places, upload(amounts))

    def _change(self, past: Past) -> tuple[int, "array[int]"]:
        """Returns how many of the counted tokens stay, and the tokens that follow those."""
        tally, prompt_length = past.tally, past.context.prompt_length
        self._lender.renew(tally)
        kept = min(tally.num_valid, past.length)
        if prompt_length != tally.prompt_length or kept < min(len(tally.tokens), prompt_length):
            kept = 0  # a prompt's tokens are only marked, so they can't be taken back
        added = past.tokens_from(kept)
        if added and not 0 <= min(added) <= max(added) < self._vocab_size:
            raise ValueError("a token id is out of range")
        return kept, array("i", added)
