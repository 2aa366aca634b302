"""The flags for changing what is served."""

from pathlib import Path
from typing import Annotated

from seedspec.errors import StartupError, one_line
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
    flag("lora-modules", "Serve a PEFT folder as the model NAME. Repeatable.", metavar="NAME=PATH"),
]
UpdateInPlace = Annotated[
    bool, flag("update-in-place", "Never hold two bases: an update waits for the replies to end.")
]
Policies = Annotated[
    Path | None,
    flag("policies", "Keep the current policies in this file too, for when every process is lost."),
]


def parse_lora_modules(given: list[str] | None) -> dict[str, str]:
    """Returns each adapter's folder, by name."""
    folders: dict[str, str] = {}
    for entry in given or ():
        name, _, path = entry.partition("=")
        if not (name and path):
            raise StartupError(f"--lora-modules must be NAME=PATH, not {one_line(entry, 100)!r}")
        if folders.setdefault(name, path) != path:
            raise StartupError(f"--lora-modules names {one_line(name, 100)!r} twice")
    return folders
