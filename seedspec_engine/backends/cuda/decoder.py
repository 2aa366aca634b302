"""The decoder of models/description.py up to its head, as one graph for each bucket of rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from seedspec.paging import pages_for
from seedspec_engine.backends.cuda.attention import Attention
from seedspec_engine.backends.cuda.batch import BUCKETS, Batch, Layout, Piece, buffer_size
from seedspec_engine.backends.cuda.device import Device
from seedspec_engine.backends.cuda.kernels.kv import KvPages, rotate_and_store
from seedspec_engine.backends.cuda.kernels.matmul import Matrix, operand_dtype
from seedspec_engine.backends.cuda.kernels.rowwise import activate, add_and_normalize, norm_on
from seedspec_engine.backends.cuda.tables import BlockTables
from seedspec_engine.backends.cuda.tuning import Tuning
from seedspec_engine.backends.reference.rope import turns_per_token
from seedspec_engine.models.description import Layer, Model, Norm


@dataclass(frozen=True)
class _Layer:
    attention_norm: Norm
    qkv: Matrix
    head_norms: Tensor | None
    window: int | None
    attention_out: Matrix
    mlp_norm: Norm
    mlp_in: Matrix
    mlp_out: Matrix

    @staticmethod
    def of(layer: Layer, device: torch.device, tuning: Tuning) -> "_Layer":
        matrix, head_norms = partial(Matrix.of, device=device, tuning=tuning), None
        if layer.query_norm and layer.key_norm:
            head_norms = torch.stack([layer.query_norm.weight, layer.key_norm.weight]).to(device)
        return _Layer(
            norm_on(device, layer.attention_norm),
            matrix(layer.qkv),
            head_norms,
            layer.window,
            matrix(layer.attention_out),
            norm_on(device, layer.mlp_norm),
            matrix(layer.mlp_in),
            matrix(layer.mlp_out),
        )


class Decoder:
    def __init__(
        self, model: Model, num_pages: int, attention: Attention, tuning: Tuning, device: Device
    ) -> None:
        self._shape = shape = model.architecture
        self._dtype, self._tuning = operand_dtype(model.dtype), tuning
        self._attention, self._device, location = attention, device, device.location
        table_pages = pages_for(shape.context_length, attention.page_size)
        tile_rows = attention.tile_rows(shape, self._dtype, tuning)
        self.layout = Layout(attention.page_size, tile_rows, table_pages)
        self.tables = BlockTables(self.layout, num_pages, device)

        matrix = partial(Matrix.of, device=location, tuning=tuning)
        self._embedding = matrix(model.embedding())
        head, positions, rope = model.head(), model.positions(), shape.rope
        self.head = matrix(head) if head else self._embedding
        self._positions = matrix(positions) if positions else None
        self._turns = turns_per_token(rope, shape.head_dim).to(location) if rope else None
        self._layers = [
            _Layer.of(model.layer(i), location, tuning) for i in range(shape.num_layers)
        ]
        self._final_norm = norm_on(location, model.final_norm())

        size = (num_pages, attention.page_size, shape.num_kv_heads, shape.head_dim)
        zeros = partial(torch.zeros, size, dtype=self._dtype, device=location)
        self._pages = [KvPages(zeros(), zeros()) for _ in self._layers]

        # Capturing runs each program once. Rows of zeros write only a page that nobody holds yet.
        self._buffer = torch.zeros(buffer_size(BUCKETS[-1]), dtype=torch.int32, device=location)
        buckets = sorted(BUCKETS, reverse=True)
        batches = [Batch.view(self._buffer, rows, self.tables.pages) for rows in buckets]
        self.pool = device.new_graph_pool()
        graphs = device.capture([partial(self.forward, batch) for batch in batches], self.pool)
        self._graphs = dict(zip(buckets, graphs, strict=True))

    def run(self, pieces: Sequence[Piece]) -> Tensor:
        """Queues one pass. Returns its rows' inputs to the head, which last until the next pass."""
        self.tables.update(pieces)
        bucket, array = self.layout.lay_out(pieces)
        self._buffer[: len(array)] = self._device.upload(array)
        return self._graphs[bucket]()

    def forward(self, batch: Batch) -> Tensor:
        """Runs the layers. It is captured, so only tensors' contents may differ between passes."""
        shape, attend = self._shape, self._attention.prepare(batch, self.layout, self._tuning)
        hidden = self._embedding.look_up(batch.tokens)  # the residual stream
        delta = self._positions.look_up(batch.positions) if self._positions else None
        for layer, pages in zip(self._layers, self._pages, strict=True):
            qkv = layer.qkv.apply(self._normalize(hidden, delta, layer.attention_norm))
            queries = rotate_and_store(qkv, layer.head_norms, self._turns, batch, pages, shape)
            delta = layer.attention_out.apply(attend(queries, pages, layer.window).flatten(1))
            inner = layer.mlp_in.apply(self._normalize(hidden, delta, layer.mlp_norm))
            delta = layer.mlp_out.apply(activate(inner, shape.activation, self._dtype))
        return self._normalize(hidden, delta, self._final_norm)

    def _normalize(self, hidden: Tensor, delta: Tensor | None, norm: Norm) -> Tensor:
        shape = self._shape
        return add_and_normalize(hidden, delta, norm, shape.norm_eps, shape.layer_norm, self._dtype)
