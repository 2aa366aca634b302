"""The input file: checked whole before anything runs, and then streamed from a copy.

The copy is what runs, so the input may be a pipe, or be edited meanwhile. It is a temporary SQLite
database, which keeps a few megabytes in memory and the rest in a file that has no name.
"""

import json
import sqlite3
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gateway.fronts.http.requests import Translation
from gateway.validation.parameters import require
from gateway.validation.thinking import EFFORTS
from seedspec import InvalidRequestError, Message, Parameters, SeedspecError
from seedspec.errors import one_line
from seedspec_cli.batch.lines import Line, check_ranges, read_line
from seedspec_cli.display import progress_bar
from seedspec_cli.text_files import read_lines

_MOST_NAMED = 10


@dataclass(frozen=True)
class Job:
    number: int  # of its line, for people
    index: int  # among the lines that are not blank
    labels: dict[str, Any]
    request: Translation
    digest: str


class Jobs:
    """The requests of a file whose every line can be read. It may be iterated many times."""

    def __init__(self, path: Path, read: Callable[[str], Line], num_stored: int) -> None:
        self._read = read
        self._copy = sqlite3.connect("", check_same_thread=False)  # any thread may finalize it
        weakref.finalize(self, self._copy.close)
        with _using_the_copy(), self._copy:
            self._copy.execute(
                "CREATE TABLE lines (number INTEGER PRIMARY KEY, model, custom_id, digest, text)"
            )
            insert = "INSERT INTO lines VALUES (?, ?, ?, ?, ?)"
            self._length = self._copy.executemany(insert, self._check(path, num_stored)).rowcount

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Job]:
        return self.starting_at(0)

    def starting_at(self, first: int, parses_reasoning: bool = False) -> Iterator[Job]:
        query = "SELECT number, text FROM lines ORDER BY number LIMIT -1 OFFSET ?"
        for index, (number, text) in enumerate(self._select(query, first), first):
            line = self._read(text)
            yield Job(number, index, line.labels, line.request, line.digest(parses_reasoning))

    def digests(self, parses_reasoning: bool = False) -> Iterator[tuple[int, str]]:
        """Yields each line's number and digest."""
        query = "SELECT number, digest, text FROM lines ORDER BY number"
        for number, digest, text in self._select(query):
            yield number, digest or self._read(text).digest(parses_reasoning)

    def models(self) -> Iterator[str | None]:
        """Yields the model that each line names."""
        return (model for (model,) in self._select("SELECT model FROM lines ORDER BY number"))

    def distinct_models(self) -> Iterator[tuple[int, str | None]]:
        """Yields each model that the lines name, in order, after the number of its first line."""
        return self._select(
            "SELECT min(number) AS first, model FROM lines GROUP BY 2 ORDER BY first"
        )

    def warnings(self) -> list[str]:
        """Names the lines whose `custom_id` an earlier line has, which would spoil a join on it."""
        query = """
            SELECT number, first, custom_id, count(*) OVER () FROM lines JOIN (
                SELECT custom_id, min(number) AS first FROM lines WHERE custom_id IS NOT NULL
                GROUP BY custom_id HAVING count(*) > 1
            ) USING (custom_id) WHERE number > first ORDER BY number LIMIT ?
        """
        repeats = list(self._select(query, _MOST_NAMED))
        named = [
            f"line {number} of --input repeats the custom_id {one_line(label, 80)} of line {first}"
            for number, first, label, _ in repeats
        ]
        more = repeats[0][-1] - len(repeats) if repeats else 0
        return named + [f"and {more} more repeat a custom_id"] * bool(more)

    def _check(self, path: Path, num_stored: int) -> Iterator[tuple[object, ...]]:
        """Yields each line's columns. After the last, it raises if any line was bad."""
        problems, num_bad = list[str](), 0
        with progress_bar("lines checked") as step:
            for index, (number, text) in enumerate(read_lines(path, "--input")):
                step()
                try:
                    line = self._read(text)
                except InvalidRequestError as error:
                    if (num_bad := num_bad + 1) <= _MOST_NAMED:
                        problem = one_line(error if error.field else error.problem, 500)
                        problems.append(f"line {number} of --input: {problem}")
                    continue
                if not num_bad:
                    label = line.labels.get("custom_id")
                    custom_id = None if label is None else json.dumps(label)
                    is_known = index < num_stored and not line.turns_thinking_off  # on any server
                    digest = line.digest() if is_known else None
                    yield number, line.request.model, custom_id, digest, text
        if more := num_bad - len(problems):
            problems.append(f"and {more} more")
        if problems:
            raise SeedspecError("\n".join(problems))

    def _select(self, query: str, *values: object) -> Iterator[Any]:
        with _using_the_copy():
            # `yield from` would close the cursor, which raises if the copy was collected first.
            for row in self._copy.execute(query, values):  # noqa: UP028
                yield row


def read_jobs(
    path: Path,
    defaults: Parameters,
    opening: list[Message] | None,
    num_stored: int = 0,
    effort: str | None = None,
) -> Jobs:
    """Reads the input file's requests, or raises an error that names its bad lines.

    With `opening`, each `prompt` is a user's message after those. The first `num_stored` lines are
    digested as they are checked, which spares a run that resumes a second reading of them.
    """
    check_ranges(defaults)  # or every line would be blamed for a flag
    require(
        effort in (None, *EFFORTS), "reasoning_effort", f"one of {', '.join(EFFORTS)}", repr(effort)
    )
    return Jobs(path, lambda text: read_line(text, defaults, opening, effort), num_stored)


@contextmanager
def _using_the_copy() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise SeedspecError(
            f"cannot keep a copy of --input in the temporary folder, which TMPDIR names: {error}"
        ) from error
