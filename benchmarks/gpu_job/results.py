"""The JSON file that each part adds its record to."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Record:
    """What one part has found. Each addition is saved, so a part that is killed leaves it."""

    def __init__(self, save: Callable[[], None]) -> None:
        self.content: dict[str, Any] = {"status": "unfinished", "problems": []}
        self._save = save

    def add(self, **findings: object) -> None:
        self.content |= findings
        self._save()

    def fail(self, problem: str) -> None:
        """Notes a problem. The part may go on."""
        print(f"FAILED: {problem}", flush=True)
        self.add(problems=[*self.content["problems"], problem])

    def finish(self) -> bool:
        """Returns whether the part passed."""
        passed = not self.content["problems"]
        self.add(status="passed" if passed else "failed")
        return passed


class Results:
    """The results file. A part that runs again replaces its own record, and leaves the others."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.parts: dict[str, dict[str, Any]] = {}
        if path.exists():
            try:
                self.parts = dict(json.loads(path.read_text())["parts"])
            except (OSError, ValueError, KeyError, TypeError) as error:
                raise SystemExit(f"{path} does not hold this job's results: {error!r}") from error

    def begin(self, part: str) -> Record:
        record = Record(self._save)
        self.parts[part] = record.content
        self._save()
        return record

    def _save(self) -> None:
        passed = all(part["status"] == "passed" for part in self.parts.values())
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_name(f"{self.path.name}.partial")
        partial.write_text(json.dumps({"passed": passed, "parts": self.parts}, indent=1) + "\n")
        partial.replace(self.path)
