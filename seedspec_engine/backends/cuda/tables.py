"""Sequences' block tables, which stay on the device from one step to the next."""

from collections.abc import Sequence

import numpy as np
import torch

from seedspec.workers.paging import pages_for
from seedspec_engine.backends.cuda.batch import BUCKETS, Layout, Run
from seedspec_engine.backends.cuda.device import Device
from seedspec_engine.backends.cuda.leases import Lender


class BlockTables:
    """The block tables on the device. Each group has a row for each sequence that a pass holds."""

    def __init__(self, layout: Layout, num_pages: int, device: Device) -> None:
        self._layout, self._num_pages, self._device = layout, num_pages, device
        self._lender = Lender(BUCKETS[-1])
        size = layout.num_groups, BUCKETS[-1] * layout.table_pages
        self.pages = torch.zeros(size, dtype=torch.int32, device=device.location)

    def update(self, runs: Sequence[Run]) -> None:
        """Checks and uploads the entries that the runs' rows lie in, and any before those that
        the device lacks. Raises ValueError for a page that does not exist.
        """
        size, places, pages = self._layout.page_size, list[int](), list[int]()
        groups = self._layout.num_groups
        for segment, lease, begin, end, _ in runs:
            self._lender.renew(lease)
            first = min(lease.num_valid, segment.start + begin) // size
            stop, offset = pages_for(segment.start + end, size), self._layout.table_at(lease)
            places += range(offset + first, offset + stop)
            pages.extend(segment.block_table[first * groups : stop * groups])
        if not 0 <= min(pages) <= max(pages) < self._num_pages:
            raise ValueError("no such KV page")
        upload, entries = self._device.upload, np.array(pages, np.int32).reshape(-1, groups)
        self.pages.index_copy_(1, upload(np.array(places)), upload(entries.T.copy()))
        for segment, lease, _, end, _ in runs:
            lease.num_valid = max(lease.num_valid, segment.start + end)
