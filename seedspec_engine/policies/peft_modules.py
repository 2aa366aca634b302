"""A model's modules that can take an adapter's term, under the names that PEFT gives them."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from seedspec_engine.models.family import HEAD_MODULE
from seedspec_engine.models.model import Model
from seedspec_engine.program.ops import Embed, Experts, Linear


class Target(NamedTuple):
    """A module, and where in the model's programs its term goes."""

    name: str  # the family's own, whatever an adapter calls it
    op_index: int
    first: int  # of the op's outputs
    outputs: int
    inputs: int
    is_table: bool
    is_router: bool

    @property
    def is_head(self) -> bool:
        return self.name == HEAD_MODULE


def targets_by_name(model: Model, used: Collection[str]) -> dict[str, Target]:
    """Returns each target under one name, spelt as in the `used` names.

    A name's prefix depends on the class that the trainer loaded, and on its transformers.
    """
    spellings = {target: _spellings(model, target.name) for target in _targets(model)}
    body = [names for target, names in spellings.items() if not target.is_head]
    style = max(range(len(body[0])), key=lambda style: sum(names[style] in used for names in body))
    named = {}
    for target, names in spellings.items():
        usual = HEAD_MODULE if target.is_head else names[style]
        named[next((name for name in [usual, *names] if name in used), usual)] = target
    return named


def _spellings(model: Model, module: str) -> list[str]:
    stored = model.family.spellings(f"{module}.weight")
    return [*(name.removesuffix(".weight") for name in stored), module]


def _targets(model: Model) -> Iterator[Target]:
    routers = {op.scores for op in model.body.of_kind(Experts)}
    for program in model.programs():
        for index, op in enumerate(program.ops):
            if not isinstance(op, Embed | Linear):
                continue
            (weight,), first, is_table = op.weights, 0, isinstance(op, Embed)
            # A tied head has the embedding's weight, and a name of its own.
            modules = weight.modules if program is model.body else [(HEAD_MODULE, op.width)]
            for name, size in modules:
                outputs, inputs = (op.width, size) if is_table else (size, weight.inputs)
                yield Target(name, index, first, outputs, inputs, is_table, op in routers)
                first += size
