"""The speculator interface in fp32, one sequence at a time."""

from collections.abc import Sequence
from functools import cache

import torch

from seedspec_engine.backends.interface import Anchor, Pick, SpeculatorBackend
from seedspec_engine.backends.reference import exact
from seedspec_engine.backends.reference.interpreter import Interpreter
from seedspec_engine.backends.reference.sampler import pick
from seedspec_engine.models.speculator import Speculator


class ReferenceSpeculator(SpeculatorBackend):
    def __init__(self, speculator: Speculator, matmul: exact.Matmul) -> None:
        read = cache(speculator.read)
        self._stages = [
            [Interpreter(program, read, matmul) for program in stage] for stage in speculator.stages
        ]

    def speculate(self, anchors: Sequence[Anchor], num_stages: int) -> list[list[Pick]]:
        return [self._speculate(anchor, num_stages) for anchor in anchors]

    def _speculate(self, anchor: Anchor, num_stages: int) -> list[Pick]:
        state, token, picks = anchor.hidden_state[None], anchor.token, []
        for position, (body, head) in enumerate(self._stages[:num_stages], anchor.position):
            state = body.run(state, torch.tensor([token]))
            picks.append(pick(head.run(state)[0], anchor.sampling, anchor.context, 0, position))
            token = max(picks[-1].token, 0)
        return picks
