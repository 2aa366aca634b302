"""One layer of a model, between its embedding and its head: enough to run every kernel at its
real shape and on real weights, and small enough to run on the reference backend as well.
"""

from dataclasses import replace

import torch

from seedspec_engine.models.description import Layer, Linear, Model, Norm


class Excerpt(Model):
    """It holds its weights, so that two backends can load them for one reading."""

    def __init__(self, whole: Model) -> None:
        shape = whole.architecture
        super().__init__(replace(shape, num_layers=1), whole.checkpoint, whole.vocab_size)
        self._embedding, self._positions = whole.embedding(), whole.positions()
        # Some models' first layers have keys so large that 16 bits hold them only roughly.
        self._layer = whole.layer(shape.num_layers // 2)
        self._final_norm, self._head = whole.final_norm(), whole.head()

    @property
    def dtype(self) -> torch.dtype:
        return self._embedding.weight.dtype

    def embedding(self) -> Linear:
        return self._embedding

    def positions(self) -> Linear | None:
        return self._positions

    def layer(self, index: int) -> Layer:
        return self._layer

    def final_norm(self) -> Norm:
        return self._final_norm

    def head(self) -> Linear | None:
        return self._head
