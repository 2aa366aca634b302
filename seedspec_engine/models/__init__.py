"""The model families, by config.json's `model_type`.

A config is checked first, so that no weights are downloaded for a model that can't run.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from seedspec.errors import StartupError, one_line
from seedspec.model_files import ModelFiles
from seedspec_engine.checkpoint import Checkpoint
from seedspec_engine.models import speculator
from seedspec_engine.models.description import Family, Model, require_option
from seedspec_engine.models.gpt2 import Gpt2
from seedspec_engine.models.llama import Llama, Mistral, Qwen2, Qwen3
from seedspec_engine.models.speculator import Speculator, SpeculatorShape

FAMILIES: dict[str, type[Family]] = {
    "gpt2": Gpt2,
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}

_Shape = TypeVar("_Shape")


def open_model(files: ModelFiles, vocab_size: int) -> Model:
    model_type = files.read_json("config.json").get("model_type")
    family = FAMILIES.get(str(model_type))
    if family is None:
        raise StartupError(
            f"model {files.name!r} has the unsupported architecture {model_type!r}; "
            f"seedspec runs {', '.join(FAMILIES)}"
        )
    return family(_describe(files, family.describe), Checkpoint(files), vocab_size)


def is_speculator(files: ModelFiles) -> bool:
    return files.read_json("config.json").get("model_type") == speculator.MODEL_TYPE


def open_speculator(files: ModelFiles, int8: bool) -> Speculator:
    return Speculator(_describe(files, SpeculatorShape.describe), Checkpoint(files), int8)


def _describe(files: ModelFiles, describe: Callable[[Mapping[str, Any]], _Shape]) -> _Shape:
    config = files.read_json("config.json")
    try:
        require_option(config, "quantization_config", None)
        return describe(config)
    except Exception as error:  # transformers checks types and values with errors of its own
        raise StartupError(
            f"cannot run model {files.name!r}: in config.json, {one_line(error)}"
        ) from error
