"""A model's files, from a folder or from the Hugging Face hub."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from seedspec.errors import StartupError, one_line
from seedspec.model import hub

TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
ADAPTER_CONFIG = "adapter_config.json"
UNSHARDED = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    *TEMPLATE_FILES.values(),
    ADAPTER_CONFIG,
    SHARD_INDEX,
]


@dataclass(frozen=True)
class ModelFiles:
    """Each text file is read once, so what is hashed is what is used, even if the file changes."""

    name: str  # as the user gave it
    folder: Path
    revision: str | None  # the hub commit, or None for a local folder
    _texts: dict[str, str | None] = field(default_factory=dict, repr=False, compare=False)

    @staticmethod
    def locate(name: str, revision: str | None = None) -> "ModelFiles":
        """Finds the configs and the tokenizer. Weights are fetched only when they are asked for.

        `revision` is a commit, tag or branch on the hub.
        """
        local = os.path.expanduser(name)  # noqa: PTH111 - Path's raises for an unknown user
        if os.path.isdir(local):  # noqa: PTH112 - and here for a name that is too long
            if revision:
                raise StartupError(
                    f"model {name!r} is a folder, so it has no revision {revision!r}; "
                    "only a model on the hub can be pinned"
                )
            files = ModelFiles(name, Path(local), None)
        elif not name or name.startswith((".", "/", "~")) or os.path.lexists(local):
            raise StartupError(f"model {name!r} is not a folder")
        else:
            snapshot = hub.fetch(name, revision or "main", _SMALL_FILES)
            files = ModelFiles(name, snapshot, snapshot.name)
        if files.read_text("config.json") is None:
            raise StartupError(f"model {name!r} has no config.json")
        return files

    @property
    def label(self) -> str:
        """Its name and its commit, for the log."""
        return f"{self.name} at commit {self.revision}" if self.revision else self.name

    def has(self, filename: str) -> bool:
        return os.path.isfile(self.folder / filename)  # noqa: PTH113 - as in `locate`

    def read_text(self, filename: str) -> str | None:
        """Returns a file's text, or None if the model has no such file."""
        if filename not in self._texts:
            try:
                self._texts[filename] = (self.folder / filename).read_text(encoding="utf-8-sig")
            except FileNotFoundError:
                self._texts[filename] = None
            except (OSError, UnicodeError) as error:
                raise self.unreadable(filename, error) from error
        return self._texts[filename]

    def read_json(self, filename: str) -> dict[str, Any]:
        """Returns a file's JSON object, which is empty if the model has no such file."""
        text = self.read_text(filename)
        try:
            content = {} if text is None else json.loads(text)
        except (RecursionError, ValueError) as error:
            raise self.unreadable(filename, error) from error
        if not isinstance(content, dict):
            raise self.unreadable(filename, "it does not hold a JSON object")
        return content

    def weight_files(self) -> list[str]:
        """Returns the names of the safetensors files that transformers would load, downloaded if
        need be. Pickled weights are never read.
        """
        chosen = self.read_json("config.json").get("transformers_weights")
        if chosen is None:
            if self.revision and self.has(SHARD_INDEX) and not self.has(UNSHARDED):
                hub.fetch(self.name, self.revision, [SHARD_INDEX, UNSHARDED])
            chosen = SHARD_INDEX if self.has(SHARD_INDEX) and not self.has(UNSHARDED) else UNSHARDED
        if not str(chosen).endswith((".safetensors", ".safetensors.index.json")):
            problem = f"transformers_weights is {chosen!r}, not a safetensors file or its index"
            raise self.unreadable("config.json", problem)
        self._require([chosen])
        names = self.shards(chosen) if chosen.endswith(".json") else [chosen]
        self._require(names)
        if self.revision:
            hub.record_refs(self.folder)
        return names

    def shards(self, index: str) -> list[str]:
        """Returns the names of the files that an index lists."""
        weight_map = self.read_json(index).get("weight_map")
        names = [*weight_map.values()] if isinstance(weight_map, dict) else []
        if not names or not all(isinstance(name, str) for name in names):
            raise self.unreadable(index, "its weight_map does not map tensors to file names")
        return sorted(set(names))

    def unreadable(self, filename: str, cause: object) -> StartupError:
        return StartupError(
            f"cannot read {one_line(filename)} of model {self.name!r}: {one_line(cause)}"
        )

    def _require(self, weight_files: list[str]) -> None:
        missing = [name for name in weight_files if not self.has(name)]
        if missing and self.revision:
            hub.fetch(self.name, self.revision, missing, show_progress=True)
        for name in missing:
            if not self.has(name):
                raise StartupError(
                    f"model {self.name!r} has no {one_line(name)}; "
                    "seedspec reads only safetensors weights"
                )
