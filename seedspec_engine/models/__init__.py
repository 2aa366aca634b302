"""The model families, by config.json's `model_type`."""

from seedspec.errors import StartupError, one_line
from seedspec.model_files import ModelFiles
from seedspec_engine.checkpoint import Checkpoint
from seedspec_engine.models.description import Family, Model, require_option
from seedspec_engine.models.gpt2 import Gpt2
from seedspec_engine.models.llama import Llama, Mistral, Qwen2, Qwen3

FAMILIES: dict[str, type[Family]] = {
    "gpt2": Gpt2,
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}


def open_model(files: ModelFiles, vocab_size: int) -> Model:
    """Checks the config first, so that no weights are downloaded for a model that can't run."""
    config = files.read_json("config.json")
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        raise StartupError(
            f"model {files.name!r} has the unsupported architecture "
            f"{config.get('model_type')!r}; seedspec runs {', '.join(FAMILIES)}"
        )
    try:
        require_option(config, "quantization_config", None)
        architecture = family.describe(config)
    except Exception as error:  # transformers checks types and values with errors of its own
        raise StartupError(
            f"cannot run model {files.name!r}: in config.json, {one_line(error)}"
        ) from error
    return family(architecture, Checkpoint(files), vocab_size)
