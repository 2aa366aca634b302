"""A model's files, from a folder or from the Hugging Face hub."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import tqdm

from seedspec.errors import StartupError, one_line

TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
ADAPTER_CONFIG = "adapter_config.json"
_SHARD_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    *TEMPLATE_FILES.values(),
    ADAPTER_CONFIG,
    _SHARD_INDEX,
]


@dataclass(frozen=True)
class ModelFiles:
    name: str  # as the user gave it
    folder: Path
    revision: str | None  # the hub commit, or None for a local folder

    @staticmethod
    def locate(name: str) -> "ModelFiles":
        """Finds the configs and the tokenizer. Weights are fetched only when they are asked for."""
        local = Path(name).expanduser()
        if name and local.is_dir():
            files = ModelFiles(name, local, None)
        elif name.startswith((".", "/", "~")) or local.exists():
            raise StartupError(f"model {name!r} is not a folder")
        else:
            snapshot = _download(name, None, _SMALL_FILES)
            files = ModelFiles(name, snapshot, snapshot.name)
        if not (files.folder / "config.json").is_file():
            raise StartupError(f"model {name!r} has no config.json")
        return files

    def read_text(self, filename: str) -> str | None:
        """Returns a file's text, or None if the model has no such file."""
        try:
            return (self.folder / filename).read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            return None
        except (OSError, UnicodeError) as error:
            raise self.unreadable(filename, error) from error

    def read_json(self, filename: str) -> dict[str, Any]:
        """Returns a file's JSON object, which is empty if the model has no such file."""
        text = self.read_text(filename)
        try:
            content = {} if text is None else json.loads(text)
        except ValueError as error:
            raise self.unreadable(filename, error) from error
        if not isinstance(content, dict):
            raise self.unreadable(filename, "it does not hold a JSON object")
        return content

    def weight_files(self) -> list[Path]:
        """Returns the safetensors files, downloaded if need be. Pickled weights are never read."""
        shards = self.read_json(_SHARD_INDEX).get("weight_map", {})
        names = sorted(set(shards.values())) or ["model.safetensors"]
        missing = [name for name in names if not (self.folder / name).is_file()]
        if missing and self.revision:
            _download(self.name, self.revision, missing)
        for name in missing:
            if not (self.folder / name).is_file():
                raise StartupError(
                    f"model {self.name!r} has no {name}; seedspec reads only safetensors weights"
                )
        return [self.folder / name for name in names]

    def unreadable(self, filename: str, cause: object) -> StartupError:
        return StartupError(f"cannot read {filename} of model {self.name!r}: {one_line(cause)}")


def _download(name: str, revision: str | None, filenames: Iterable[str]) -> Path:
    """Fetches those of the files that exist, and returns the snapshot's folder."""
    is_weights = revision is not None
    try:
        folder = huggingface_hub.snapshot_download(
            name,
            revision=revision,
            allow_patterns=list(filenames),
            tqdm_class=None if is_weights else _NoProgress,
        )
    except hub_errors.GatedRepoError as error:
        raise StartupError(
            f"model {name!r} is gated: accept its licence on huggingface.co, and set HF_TOKEN"
        ) from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise StartupError(
            f"model {name!r} is neither a folder nor a model on the Hugging Face hub"
        ) from error
    except Exception as error:  # the hub client passes on its HTTP library's errors too
        raise StartupError(
            f"model {name!r} is not a folder, and downloading it failed: {one_line(error)}"
        ) from error
    return Path(folder)


class _NoProgress(tqdm):
    """A progress bar that shows nothing: the small files come in a moment, or from the cache."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)  # type: ignore[no-untyped-call]
