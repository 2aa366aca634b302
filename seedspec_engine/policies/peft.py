"""Reads a PEFT folder as an adapter for a model."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import torch
from torch import Tensor

from seedspec.errors import StartupError, one_line
from seedspec.model.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelFiles
from seedspec.model.fingerprint import digest
from seedspec.workers.policies import Source
from seedspec_engine.checkpoint import Checkpoint
from seedspec_engine.models.family import HEAD_MODULE
from seedspec_engine.models.model import Model
from seedspec_engine.policies.peft_config import LoraConfig
from seedspec_engine.policies.peft_copies import Copy, problem_with_copies
from seedspec_engine.policies.peft_modules import targets_by_name
from seedspec_engine.program.adapter import Adapter, LowRank

logger = logging.getLogger(__name__)

# PEFT writes the prefix, and prime-rl does not.
_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\."
    r"(?:(?P<matrix>lora_[AB]\.weight|lora_embedding_[AB])|(?:base_layer\.)?weight)"
)
_LINEAR_PAIR = ("lora_A.weight", "lora_B.weight")
_TABLE_PAIR = ("lora_embedding_A", "lora_embedding_B")


@dataclass(frozen=True, eq=False)
class PeftAdapter(Adapter):
    copies: Sequence[Copy]  # each base that it runs on must have these


def read_adapter(
    path: str, root: Path | None, model: Model, bases: Sequence[Mapping[str, str]] | None = None
) -> tuple[Source, PeftAdapter]:
    """Returns an adapter and its digest, or raises StartupError with the cause.

    Its copies must suit one of `bases`, if there are any. Those are `table_digests`, and by default
    the model's.
    """
    files = ModelFiles.in_folder(path, root, "adapter", ADAPTER_CONFIG)
    config = LoraConfig(files)
    with closing(Checkpoint(files, ADAPTER_WEIGHTS, only_finite=True)) as checkpoint:
        own_digest, adapter = _Reader(files, config, checkpoint, model).read()
    if adapter.copies:
        tables = [model.family.table_digests()] if bases is None else bases
        problems = [problem_with_copies(adapter.copies, it) for it in tables]
        if problems and all(problems):
            raise StartupError(f"{files.title} {problems[0]}")
    return Source(own_digest, path), adapter


class _Reader:
    """Holds an adapter's tensors to its config and to a model. Modules go by the file's names."""

    def __init__(
        self, files: ModelFiles, config: LoraConfig, checkpoint: Checkpoint, model: Model
    ) -> None:
        self._files, self._config, self._checkpoint, self._model = files, config, checkpoint, model
        self._pairs: dict[str, dict[str, str]] = defaultdict(dict)  # tensors' names, by matrix
        self._copies: dict[str, str] = {}  # each one's module
        for name in checkpoint:
            self._sort(name)
        if not self._pairs:
            raise self._refusal("has no LoRA matrices for the language model")
        self._targets = targets_by_name(model, {*self._pairs, *self._copies.values()})
        self._modules = {target.name: module for module, target in self._targets.items()}
        self._embedding = self._modules[model.family.embedding_module]
        self._head = self._modules[HEAD_MODULE]
        self._is_tied = model.family.config.tie_word_embeddings and config.ties_tables()

    def read(self) -> tuple[str, PeftAdapter]:
        """Returns its digest, and the adapter.

        The digest is of each term's matrices and scale, and of the copies' values. It is the same
        however the config and the names are spelt.
        """
        self._check_modules()
        strengths = self._config.strengths([*self._pairs])
        names = {module: self._pair_of(module, it.rank) for module, it in strengths.items()}
        pairs = {
            module: [*map(self._checkpoint.read_as_stored, it)] for module, it in names.items()
        }
        if self._is_tied:
            self._check_tying(pairs)

        dtype = reduce(torch.promote_types, {it.dtype for pair in pairs.values() for it in pair})
        body: dict[int, list[LowRank]] = {}
        head: dict[int, list[LowRank]] = {}
        described = {}
        for module in sorted(pairs, key=lambda module: self._targets[module].first):
            target, scale = self._targets[module], strengths[module].scale
            down, up = (it.to(dtype) for it in pairs[module])
            term = LowRank(
                target.first, down.T.contiguous() if target.is_table else down, up, scale
            )
            (head if target.is_head else body).setdefault(target.op_index, []).append(term)
            described[target.name] = [*map(self._checkpoint.digest_of, names[module]), scale]
        copies = [self._read_copy(name, module) for name, module in self._copies.items()]
        copied = {it.module: it.digests[torch.float32] for it in copies}
        return digest([described, copied]), PeftAdapter(body, head, copies)

    def _sort(self, name: str) -> None:
        if self._model.family.unused_tensors.search(name):
            return  # such as a vision tower's, whose layers have the same endings
        if not (match := _TENSOR.fullmatch(name)):
            raise self._refusal(f"has {one_line(name)}, which is no LoRA matrix")
        if not match["matrix"]:
            self._copies[name] = match["module"]
        elif self._pairs[match["module"]].setdefault(match["matrix"], name) != name:
            raise self._refusal(f"has {one_line(name)} twice, with and without PEFT's prefix")

    def _check_modules(self) -> None:
        """Raises unless the modules that have matrices are the model's, and the config's."""
        for name, module in self._copies.items():
            if module not in (self._embedding, self._head):
                raise self._refusal(f"has {one_line(name)}, which is no LoRA matrix")
        if unknown := [module for module in self._pairs if module not in self._targets]:
            cause = (
                f"which is no linear layer or embedding of model {self._model.checkpoint.name!r}"
            )
            if ".experts." in f"{unknown[0]}.":
                cause = "and seedspec implements no adapters on experts"
            raise self._refusal(f"adapts {one_line(unknown[0])}, {cause}")

        targets = self._targets
        linear = [module for module, it in targets.items() if not (it.is_table or it.is_head)]
        targeted = self._config.targeted([*targets], linear)
        targeted |= {self._embedding, self._head} if self._is_tied else set()
        if stray := [module for module in self._pairs if module not in targeted]:
            raise self._refusal(
                f"has matrices for {stray[0]}, which its {ADAPTER_CONFIG} does not target, so PEFT "
                "would ignore them"
            )
        # From transformers 5 on a router is no linear layer, so PEFT passes over it.
        missing = sorted(it for it in targeted - {*self._pairs} if not targets[it].is_router)
        if missing:
            problem = f"has no matrices for {missing[0]}, which its {ADAPTER_CONFIG} targets"
            if self._config.has_exact_targets or self._is_tied:
                raise self._refusal(f"{problem}; it may be for another model")
            logger.warning("%s %s; as in PEFT, it adds nothing there", self._files.title, problem)

    def _pair_of(self, module: str, rank: int) -> list[str]:
        """Returns the names of a module's two tensors, or raises if they don't fit it."""
        target, names = self._targets[module], self._pairs[module]
        down, up = _TABLE_PAIR if target.is_table else _LINEAR_PAIR
        if names.keys() != {down, up}:
            raise self._refusal(
                f"has {' and '.join(names)} for {module}, which needs {down} and {up}"
            )
        self._check_shape(names[down], (rank, target.inputs), "the model and its rank imply")
        self._check_shape(names[up], (target.outputs, rank), "the model and its rank imply")
        return [names[down], names[up]]

    def _check_tying(self, pairs: Mapping[str, Sequence[Tensor]]) -> None:
        """Raises if the head's term is not the embedding's. PEFT would load both into one."""
        for ours, theirs in zip(pairs[self._embedding], pairs[self._head][::-1], strict=True):
            if not torch.equal(ours.float(), theirs.T.float()):
                raise self._refusal(
                    f"has ensure_weight_tying, but its matrices for {self._embedding} and "
                    f"{self._head} differ"
                )

    def _read_copy(self, name: str, module: str) -> Copy:
        shape = (self._model.embedding_rows, self._model.hidden_size)
        self._check_shape(name, shape, "the base has")
        return Copy(self._targets[module].name, self._checkpoint.digests_of(name))

    def _check_shape(self, name: str, shape: tuple[int, int], reason: str) -> None:
        if (stored := self._checkpoint.shape_of(name)) != shape:
            raise StartupError(
                f"tensor {name} of {self._files.title} has the shape {one_line([*stored], 60)}, "
                f"but {reason} {[*shape]}"
            )

    def _refusal(self, cause: str) -> StartupError:
        return StartupError(f"{self._files.title} {cause}")
