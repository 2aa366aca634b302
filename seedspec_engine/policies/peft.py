"""Reads a PEFT folder as an adapter for a model."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from seedspec.errors import StartupError, one_line
from seedspec.model.files import ADAPTER_CONFIG, ModelFiles
from seedspec.model.fingerprint import digest
from seedspec.workers.policies import Source
from seedspec_engine.checkpoint import Checkpoint
from seedspec_engine.models.family import HEAD_MODULE
from seedspec_engine.models.model import Model
from seedspec_engine.policies.peft_config import LoraConfig
from seedspec_engine.program.adapter import Adapter, LowRank
from seedspec_engine.program.ops import Embed, Linear

_WEIGHTS = "adapter_model.safetensors"
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:[AB]\.weight|embedding_[AB])")


class _Target(NamedTuple):
    """A module that can take a term, and where in the model's programs that goes."""

    in_head: bool
    op_index: int
    first: int
    outputs: int
    inputs: int
    is_table: bool


def read_adapter(path: str, root: Path | None, model: Model) -> tuple[Source, Adapter]:
    """Returns an adapter and its digest, or raises StartupError with the cause."""
    files = ModelFiles.in_folder(path, root, "adapter", ADAPTER_CONFIG)
    config, targets = LoraConfig(files), dict(_targets(model))
    with closing(Checkpoint(files, _WEIGHTS, only_finite=True)) as checkpoint:
        pairs: dict[str, list[str]] = defaultdict(list)
        for name in checkpoint:
            if not (match := _TENSOR.fullmatch(name)):
                raise StartupError(f"{files.title} has {one_line(name)}, which is no LoRA matrix")
            pairs[match[1]].append(name)
        if not pairs:
            raise StartupError(f"{files.title} has no tensors")

        terms: list[dict[int, list[LowRank]]] = [defaultdict(list), defaultdict(list)]
        scales = {}
        for module, names in pairs.items():
            if (target := targets.get(module)) is None:
                raise StartupError(
                    f"{files.title} adapts {one_line(module)}, which is no linear layer or "
                    f"embedding of model {model.checkpoint.name!r}"
                )
            rank, scales[module] = config.rank_and_scale(module)
            term = _read_term(files, checkpoint, names, target, rank, scales[module])
            terms[target.in_head][target.op_index].append(term)
        source = Source(digest([checkpoint.digest(), scales]), path)
    body, head = (
        {index: sorted(own, key=lambda term: term.first) for index, own in each.items()}
        for each in terms
    )
    return source, Adapter(body, head)


def _read_term(
    files: ModelFiles,
    checkpoint: Checkpoint,
    names: list[str],
    target: _Target,
    rank: int,
    scale: float,
) -> LowRank:
    if len(names) != 2:
        raise StartupError(f"{files.title} has {one_line(names[0])}, without its other half")
    shapes = dict(zip(sorted(names), [(rank, target.inputs), (target.outputs, rank)], strict=True))
    for name, shape in shapes.items():
        if checkpoint.shape_of(name) != shape:
            raise StartupError(
                f"tensor {one_line(name)} of {files.title} has the shape "
                f"{list(checkpoint.shape_of(name))}, but the model and r imply {list(shape)}"
            )
    down, up = (checkpoint.read(name, *shape) for name, shape in shapes.items())
    return LowRank(target.first, down.T.contiguous() if target.is_table else down, up, scale)


def _targets(model: Model) -> Iterator[tuple[str, _Target]]:
    """Yields each module that can take a term, under each of its spellings."""
    for in_head, program in enumerate(model.programs()):
        for index, op in enumerate(program.ops):
            if not isinstance(op, Embed | Linear):
                continue
            (weight,), first = op.weights, 0
            # A tied head has the embedding's weight, and a name of its own.
            for name, size in [(HEAD_MODULE, op.width)] if in_head else weight.modules:
                is_table = isinstance(op, Embed)
                outputs, inputs = (op.width, size) if is_table else (size, weight.inputs)
                target = _Target(bool(in_head), index, first, outputs, inputs, is_table)
                for spelling in [f"{name}.weight", *model.family.spellings(f"{name}.weight")]:
                    yield spelling.removesuffix(".weight"), target
                first += size
