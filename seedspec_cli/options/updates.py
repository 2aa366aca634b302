"""The flags for changing what is served."""

from pathlib import Path
from typing import Annotated

from seedspec.errors import InvalidRequestError, StartupError, one_line
from seedspec.transport.strict_json import parse_object
from seedspec.workers.policies import problem_with_name
from seedspec_cli.options import flags_under

flag = flags_under("Updates and adapters")

AllowUpdates = Annotated[
    Path | None,
    flag("allow-updates", "Take new weights and adapters from under this folder.", metavar="DIR"),
]
AdminKey = Annotated[
    str | None, flag("admin-key", "The key for updates. Off loopback they need one.")
]
LoraModules = Annotated[
    list[str] | None,
    flag(
        "lora-modules",
        "Serve a PEFT folder, or one on the hub, as the model NAME. Repeatable.",
        metavar="NAME=PATH",
    ),
]
UpdateInPlace = Annotated[
    bool, flag("update-in-place", "Never hold two bases: an update waits for the replies to end.")
]
Policies = Annotated[
    Path | None,
    flag("policies", "Keep the current policies in this file too, for when every process is lost."),
]


def parse_lora_modules(given: list[str] | None, base: str | None = None) -> dict[str, str]:
    """Returns each adapter's folder or hub name, by its own name, which may not be the `base`'s."""
    folders: dict[str, str] = {}
    for entry in given or ():
        name, path = _read_json(entry) if is_json(entry) else entry.partition("=")[::2]
        if not (name and path):
            raise StartupError(f"--lora-modules must be NAME=PATH, not {one_line(entry, 100)!r}")
        if problem := problem_with_name(name):
            raise StartupError(f"a name in --lora-modules {problem}")
        if name == base:
            raise StartupError(f"--lora-modules names {name!r}, which is the base's name")
        if folders.setdefault(name, path) != path:
            raise StartupError(f"--lora-modules names {one_line(name, 100)!r} twice")
    return folders


def is_json(entry: str) -> bool:
    return entry.lstrip().startswith("{")


def _read_json(entry: str) -> tuple[str, str]:
    """Returns the name and the path of vLLM's other form. Its `base_model_name` is only a label."""
    try:
        fields = parse_object(entry, "--lora-modules")
    except InvalidRequestError as error:
        raise StartupError(one_line(error)) from error
    name, path = fields.pop("name", None), fields.pop("path", None)
    if others := [key for key, value in fields.items() if value and key != "base_model_name"]:
        raise StartupError(f"{one_line(others[0], 60)} in --lora-modules is not supported")
    if not (isinstance(name, str) and isinstance(path, str) and path.isprintable()):
        raise StartupError("JSON in --lora-modules must have a name and a path, as text")
    return name, path
