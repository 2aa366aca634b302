"""Who may update a service, and from where. Gateways and workers hold the same rule."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from seedspec.errors import RequestError, StartupError, one_line
from seedspec.transport.api_keys import ApiKeys
from seedspec.transport.rpc import is_loopback

_MAX_PATH_LENGTH = 4096


@dataclass(frozen=True)
class UpdateAccess:
    """What --allow-updates and --admin-key allow. By default, nothing."""

    root: Path | None = None  # with links resolved
    admin_key: str | None = field(default=None, repr=False)

    @staticmethod
    def of_flags(folder: Path | None, admin_key: str | None, host: str) -> "UpdateAccess":
        """Raises StartupError if the flags are wrong, or would let strangers update."""
        ApiKeys(() if admin_key is None else [admin_key], "admin key")
        if folder is None:
            return UpdateAccess(None, admin_key)
        root = os.path.realpath(os.path.expanduser(folder))  # noqa: PTH111 - Path's may raise
        if not os.path.isdir(root):  # noqa: PTH112 - likewise
            raise StartupError(f"--allow-updates {str(folder)!r} is not a folder")
        if not (admin_key or is_loopback(host)):
            raise StartupError(
                f"--allow-updates needs --admin-key, since others can reach --host {host}"
            )
        return UpdateAccess(Path(root), admin_key)

    def check_allowed(self) -> Path:
        """Returns the root, or raises RequestError if updates are off."""
        if self.root is None:
            cause = "updates are off: start the server with --allow-updates DIR"
            raise RequestError(grpc.StatusCode.FAILED_PRECONDITION, cause)
        return self.root

    def check(self, headers: Mapping[str, str]) -> None:
        """Raises RequestError unless updates are on, and the headers hold the admin key, if any."""
        ApiKeys([self.admin_key] if self.admin_key else (), "admin key").check(headers)
        self.check_allowed()

    def resolve(self, path: str) -> str:
        """Returns a path with its links resolved, or raises StartupError if it leaves the root.

        A relative path starts from the working folder if that leads under the root, as a trainer
        beside the server would mean it, and otherwise from the root.
        """
        root = self.check_allowed()
        if not (0 < len(path) <= _MAX_PATH_LENGTH and path.isprintable()):
            raise StartupError(f"{one_line(path, 60)!r} is not a path")
        for candidate in (path, root / path):
            if Path(resolved := os.path.realpath(candidate)).is_relative_to(root):
                return resolved
        raise StartupError(f"{one_line(path, 200)!r} leads outside --allow-updates {root}")

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """What a gateway sends its workers."""
        return (("authorization", f"Bearer {self.admin_key}"),) if self.admin_key else ()
