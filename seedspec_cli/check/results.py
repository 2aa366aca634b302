"""What a check found."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from seedspec_cli.check.cases import Case
from seedspec_cli.check.differences import Difference, difference
from seedspec_cli.check.replies import Reply


@dataclass(frozen=True)
class Finding:
    request: Case
    problem: str
    texts: Sequence[str]  # the reference's first, where there is one
    difference: Difference | None = None


@dataclass(frozen=True)
class Result:
    status: Literal["passed", "failed", "skipped"]
    summary: str
    findings: Sequence[Finding] = ()


def compared(pairs: Iterable[tuple[Case, Reply, Reply]]) -> Result:
    """Each is a request, its reference, and the reply that must equal it."""
    pairs = [(case, ours, theirs) for case, ours, theirs in pairs if ours.text or theirs.text]
    if not pairs:
        return Result("skipped", "there was no text to compare")
    forks: list[Finding] = []
    drifts: list[Finding] = []
    for case, expected, got in pairs:
        if found := difference(expected, got):
            finding = Finding(case, found.describe(), [expected.text, got.text], found)
            (forks if found.fork else drifts).append(finding)
    if forks or drifts:
        summary = f"{len(forks)} of {len(pairs)} replies differ"
        summary += f", and {len(drifts)} more in logprobs alone" if drifts else ""
        return Result("failed", summary, forks + drifts)
    has_logprobs = all(expected.tokens and got.tokens for _, expected, got in pairs)
    what = "tokens and logprobs" if has_logprobs else "text"
    return Result("passed", f"{len(pairs)} replies have the same {what}")
