"""A model on the device: its body, as one graph for each bucket of rows, and its head."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from seedspec.workers.paging import pages_for
from seedspec_engine.backends.cuda.attention import Attention
from seedspec_engine.backends.cuda.batch import BUCKETS, Batch, Layout, Run, buffer_size
from seedspec_engine.backends.cuda.device import Device
from seedspec_engine.backends.cuda.kernels.kv import KvPages
from seedspec_engine.backends.cuda.kernels.matmul import operand_dtype
from seedspec_engine.backends.cuda.program import DeviceProgram, KvLayer, Pass, Uploader
from seedspec_engine.backends.cuda.tables import BlockTables
from seedspec_engine.backends.cuda.tuning import Tuning
from seedspec_engine.models.model import Model


class Decoder:
    def __init__(
        self, model: Model, num_pages: int, attention: Attention, tuning: Tuning, device: Device
    ) -> None:
        heads, dtype, location = model.heads, operand_dtype(model.dtype), device.location
        self._attention, self._tuning, self._device = attention, tuning, device
        table_pages = pages_for(model.context_length, attention.page_size)
        tile_rows = attention.tile_rows(heads, dtype, tuning)
        self._groups = groups = model.kv_groups
        self.layout = Layout(attention.page_size, tile_rows, table_pages, len(groups))
        self.tables = BlockTables(self.layout, num_pages, device)

        uploader = Uploader(model, location, tuning)
        self._body = DeviceProgram(model.body, uploader, dtype)
        self._head = DeviceProgram(model.head, uploader, torch.float32)

        size = (num_pages, attention.page_size, heads.num_kv_heads, heads.head_dim)
        zeros = partial(torch.zeros, size, dtype=dtype, device=location)
        self._pages = [KvPages(zeros(), zeros()) for _ in range(groups.size)]

        # Capturing runs each program once. Rows of zeros write only a page that nobody holds yet.
        length = buffer_size(BUCKETS[-1], len(groups))
        self._buffer = torch.zeros(length, dtype=torch.int32, device=location)
        buckets = sorted(BUCKETS, reverse=True)
        batches = [Batch.views(self._buffer, rows, self.tables.pages) for rows in buckets]
        self.pool = device.new_graph_pool()
        graphs = device.capture([partial(self.forward, each) for each in batches], self.pool)
        self._graphs = dict(zip(buckets, graphs, strict=True))

    def run(self, runs: Sequence[Run]) -> Tensor:
        """Queues one pass. Returns its rows' inputs to the head, which last until the next pass."""
        self.tables.update(runs)
        bucket, array = self.layout.lay_out(runs)
        self._buffer[: len(array)] = self._device.upload(array)
        return self._graphs[bucket]()

    def forward(self, batches: Sequence[Batch]) -> Tensor:
        """Queues the body, given each group's batch.

        It is captured, so only tensors' contents may differ between passes.
        """
        attends = [self._attention.prepare(batch, self.layout, self._tuning) for batch in batches]
        layers = [
            KvLayer(batches[group], attends[group], self._pages[layer])
            for group, layer in self._groups.places
        ]
        return self._body.run(Pass(None, batches[0].tokens, batches[0], layers))

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self._head.run(Pass(hidden_states))
