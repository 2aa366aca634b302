"""A file that keeps the current policies while no process does."""

import logging
import os
from pathlib import Path

from google.protobuf import json_format

from seedspec.errors import StartupError, one_line
from seedspec.v1 import worker_pb2
from seedspec.workers.policies import Policies

logger = logging.getLogger(__name__)


class RecordFile:
    """worker.proto's Policies, as JSON. A reader sees all of one version or all of another."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> Policies | None:
        """Returns what it holds, if it has been written. Raises StartupError if it is unusable."""
        try:
            with self._path.open("a+", encoding="utf-8") as file:  # it must be writable too
                file.seek(0)
                text = file.read()
            if not text.strip():
                return None
            policies = json_format.Parse(text, worker_pb2.Policies(), ignore_unknown_fields=True)
            if not policies.base.digest:
                raise ValueError("it names no base")
        except (OSError, ValueError, json_format.ParseError) as error:
            cause = one_line(error)
            raise StartupError(f"cannot use --policies {str(self._path)!r}: {cause}") from error
        return Policies.decode(policies)

    def write(self, policies: Policies) -> None:
        """A failure is only logged, since the verifiers have the policies too."""
        partial = self._path.with_name(f"{self._path.name}.{os.getpid()}")
        try:
            partial.write_text(json_format.MessageToJson(policies.encode()), encoding="utf-8")
            partial.replace(self._path)
        except OSError as error:
            logger.error("cannot write --policies %r: %s", str(self._path), one_line(error))
