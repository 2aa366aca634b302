"""Matches an adapter's regexes against modules' names, in a process that ends itself if they
take too long.

PEFT uses `re`, which holds the GIL and can't be stopped, and another engine would read some
patterns differently. The process runs this file, so it imports only the standard library.
"""

import contextlib
import json
import re
import resource
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

MAX_CPU_SECONDS = 2.0
_MAX_BYTES = 512 << 20


class PatternError(Exception):
    """A pattern is malformed, or takes too long."""


class Match(NamedTuple):
    pattern: int  # its index
    groups: dict[str, str]  # the named ones


def first_matches(
    patterns: Sequence[str], names: Sequence[str], whole: bool = False
) -> dict[str, Match]:
    """Returns, by name, the first pattern that matches its start, or with `whole` all of it."""
    if not patterns:
        return {}
    job = json.dumps([MAX_CPU_SECONDS, patterns, names, whole]).encode()
    try:
        ended = subprocess.run(
            [sys.executable, "-I", "-S", __file__], input=job, capture_output=True, check=False
        )
    except OSError as error:
        raise PatternError(f"cannot be matched: {error}") from error
    if ended.returncode:
        raise PatternError("takes too long to match")
    if isinstance(found := json.loads(ended.stdout), str):
        raise PatternError(f"is not a regex: {found}")
    return {name: Match(*match) for name, match in found.items()}


def _run_job() -> dict[str, Match] | str:
    """Returns the matches, or what is wrong with a pattern."""
    seconds, patterns, names, whole = json.load(sys.stdin)
    signal.setitimer(signal.ITIMER_PROF, seconds)  # CPU time, so load refuses no adapter
    with contextlib.suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_BYTES, _MAX_BYTES))
    found: dict[str, Match] = {}
    for index, pattern in enumerate(patterns):
        try:
            compiled = re.compile(pattern)
        except (OverflowError, RecursionError, re.error) as error:
            return str(getattr(error, "msg", error))
        matches = compiled.fullmatch if whole else compiled.match
        for name in names:
            if name not in found and (match := matches(name)):
                found[name] = Match(index, match.groupdict())
    return found


if __name__ == "__main__":
    json.dump(_run_job(), sys.stdout)
