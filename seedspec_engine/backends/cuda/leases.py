"""Lends out the rows of a fixed array on the device, to any number of sequences."""

import weakref
from collections import OrderedDict


class Lease:
    """A sequence's claim on a row. Dropping it frees the row."""

    row = -1  # if it has none
    num_valid = 0  # the sequence's first tokens for which the row is right


class Lender:
    """Lends a table's rows to sequences.

    When no row is free, the lease that was renewed longest ago loses its row. So a row is safe
    until `num_rows` other leases have been renewed.
    """

    def __init__(self, num_rows: int) -> None:
        self._free = list(reversed(range(num_rows)))
        self._leases: OrderedDict[int, weakref.ref[Lease]] = OrderedDict()

    def renew(self, lease: Lease) -> None:
        """Gives it a row if it has none."""
        if lease.row < 0:
            free = self._free
            while not free:
                row, reference = self._leases.popitem(last=False)
                if oldest := reference():  # or else it has just freed its row
                    oldest.row, oldest.num_valid = -1, 0
                    free.append(row)
                del reference  # and with it, its callback
            lease.row = row = free.pop()
            self._leases[row] = weakref.ref(lease, lambda _: free.append(row))
        self._leases.move_to_end(lease.row)
