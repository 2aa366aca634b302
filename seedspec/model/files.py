"""A model's files, from a folder or from the Hugging Face hub."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from seedspec.errors import StartupError, one_line
from seedspec.model import hub
from seedspec.model.fingerprint import digest

TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
UNSHARDED = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    *TEMPLATE_FILES.values(),
]
# With the weights, these are all that a reply depends on.
TEXT_FILES = ["config.json", "generation_config.json", *TOKENIZER_FILES]
_SMALL_FILES = [*TEXT_FILES, ADAPTER_CONFIG, SHARD_INDEX]
_MAX_UPDATED_TEXT_BYTES = 48 << 20  # they must fit a message


@dataclass(frozen=True)
class ModelFiles:
    """Each text file is read once, so what is hashed is what is used, even if the file changes."""

    name: str  # as the user gave it
    folder: Path
    revision: str | None  # the hub commit, or None for a local folder
    _texts: dict[str, str | None] = field(default_factory=dict, repr=False, compare=False)
    root: Path | None = None  # for an update: no file outside it is read
    kind: str = "model"  # or "adapter", for messages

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
        elif _is_a_path(name):
            raise StartupError(f"model {name!r} is not a folder")
        else:
            snapshot = hub.fetch(name, revision or "main", _SMALL_FILES)
            files = ModelFiles(name, snapshot, snapshot.name)
        if files.read_text("config.json") is None:
            raise StartupError(f"model {name!r} has no config.json")
        return files

    @staticmethod
    def in_folder(
        path: str, root: Path | None, kind: str = "model", config: str = "config.json"
    ) -> "ModelFiles":
        """Returns the files in a local folder, which must have that config."""
        files = ModelFiles(path, Path(path), None, root=root, kind=kind)
        if not os.path.isdir(path):  # noqa: PTH112 - as in `locate`
            raise StartupError(f"{files.title} is not a folder")
        if files.read_text(config) is None:
            is_adapter = files.has(ADAPTER_CONFIG)
            remedy = "; it holds a PEFT adapter, so load it as one" if is_adapter else ""
            raise StartupError(f"{files.title} has no {config}{remedy}")
        return files

    def texts(self) -> dict[str, str]:
        """Returns those of the TEXT_FILES that it has."""
        texts = {name: self.read_text(name) for name in TEXT_FILES}
        return {name: text for name, text in texts.items() if text is not None}

    def with_texts(self, texts: Mapping[str, str], starting: "ModelFiles") -> "ModelFiles":
        """Returns the files with these as their TEXT_FILES.

        Trainers often save no tokenizer. It is then that of the model that was served at the start.
        """
        own = {name: texts.get(name) for name in TEXT_FILES}
        if "tokenizer.json" not in texts:
            own |= {name: starting.read_text(name) for name in TOKENIZER_FILES}
        return replace(self, _texts=self._texts | own)

    @property
    def title(self) -> str:
        """What it is and its name, for a message."""
        return f"{self.kind} {self.name!r}"

    @property
    def label(self) -> str:
        """Its name and its commit, for the log."""
        return f"{self.name} at commit {self.revision}" if self.revision else self.name

    def has(self, filename: str) -> bool:
        return os.path.isfile(self.folder / filename)  # noqa: PTH113 - as in `locate`

    def path_of(self, filename: str) -> Path:
        """Returns the path to open for a file. Under a root, a link may not lead out of it."""
        if self.root is None:
            return self.folder / filename
        try:
            path = Path(os.path.realpath(self.folder / filename))
        except ValueError as error:
            raise self.unreadable(filename, error) from error
        if not path.is_relative_to(self.root):
            raise self.unreadable(filename, f"it leads outside --allow-updates {self.root}")
        if os.path.lexists(path) and not os.path.isfile(path):  # noqa: PTH113 - a pipe would block
            raise self.unreadable(filename, "it is not a regular file")
        return path

    def read_text(self, filename: str) -> str | None:
        """Returns a file's text, or None if the model has no such file."""
        if filename not in self._texts:
            try:
                path = self.path_of(filename)
                if self.root and path.stat().st_size > _MAX_UPDATED_TEXT_BYTES:
                    raise self.unreadable(filename, f"it has over {_MAX_UPDATED_TEXT_BYTES} bytes")
                self._texts[filename] = path.read_text(encoding="utf-8-sig")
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
        self.require([chosen])
        names = self.shards(chosen) if chosen.endswith(".json") else [chosen]
        self.require(names)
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
        return StartupError(f"cannot read {one_line(filename)} of {self.title}: {one_line(cause)}")

    def require(self, weight_files: list[str]) -> None:
        """Downloads the files if it must, and raises if one is missing."""
        missing = [name for name in weight_files if not self.has(name)]
        if missing and self.revision:
            hub.fetch(self.name, self.revision, missing, show_progress=True)
        for name in missing:
            if not self.has(name):
                raise StartupError(
                    f"{self.title} has no {one_line(name)}; seedspec reads only safetensors weights"
                )


def locate_adapter(name: str) -> str:
    """Returns an adapter's folder, with links resolved. One on the hub is downloaded first.

    There, `org/repo@revision` names a commit, tag or branch.
    """
    if _is_a_path(name):
        return os.path.realpath(os.path.expanduser(name))  # noqa: PTH111 - as in `locate`
    repository, _, revision = name.partition("@")
    filenames = [ADAPTER_WEIGHTS, ADAPTER_CONFIG]
    folder = hub.fetch(repository, revision or "main", filenames, kind="adapter")
    if (folder / ADAPTER_WEIGHTS).is_file():
        hub.record_refs(folder)
    return os.path.realpath(folder)


def _is_a_path(name: str) -> bool:
    return not name or name.startswith((".", "/", "~")) or os.path.lexists(name)


def files_digest(texts: Mapping[str, str]) -> str:
    return digest(dict(texts))
