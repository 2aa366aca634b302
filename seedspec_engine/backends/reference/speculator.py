"""The stages of models/speculator.py, written out in fp32."""

from collections.abc import Sequence

import torch

from seedspec_engine.backends.interface import Pick, SpeculatorBackend, Stem
from seedspec_engine.backends.reference import ops
from seedspec_engine.backends.reference.sampler import pick
from seedspec_engine.models.speculator import NORM_EPS, Speculator


class ReferenceSpeculator(SpeculatorBackend):
    def __init__(self, speculator: Speculator, matmul: ops.Matmul) -> None:
        self._shape = speculator.shape
        self._stages = speculator.stages(lambda linear: linear)
        self._matmul = matmul

    def speculate(self, stems: Sequence[Stem], num_stages: int) -> list[list[Pick]]:
        return [self._speculate(stem, num_stages) for stem in stems]

    def _speculate(self, stem: Stem, num_stages: int) -> list[Pick]:
        shape, state, token = self._shape, stem.hidden_state[None], stem.token
        if shape.input_norm:
            state = ops.unit_rms(state, NORM_EPS) * shape.input_norm.weight
        picks = []
        for position, stage in enumerate(self._stages[:num_stages], stem.position):
            assert stage.norm.bias is not None
            mixed = shape.state_weight * ops.apply(stage.projection, state, self._matmul)
            mixed += shape.token_weight * stage.embedding.rows(torch.tensor([token]))
            state = ops.gelu(ops.unit_rms(mixed, NORM_EPS) * stage.norm.weight + stage.norm.bias)
            logits = ops.apply(stage.head, state, self._matmul)[0]
            picks.append(pick(logits, stem.sampling, stem.context, 0, position))
            token = max(picks[-1].token, 0)
        return picks
