"""What a check found."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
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

    def noting(self, limit: str) -> "Result":
        return replace(self, summary=f"{self.summary}; {limit}") if limit else self


def compared(triples: Iterable[tuple[Case, Reply, Reply]], text_only: bool = False) -> Result:
    """Compares each request's reference with the reply that must equal it."""
    changed: list[Finding] = []
    drifted: list[Finding] = []
    count = num_empty = num_scored = 0
    for case, expected, got in triples:
        if not (expected.text or got.text):
            num_empty += 1
            continue
        if text_only:
            expected, got = replace(expected, tokens=()), replace(got, tokens=())
        count, num_scored = count + 1, num_scored + bool(expected.tokens)
        if found := difference(expected, got):
            finding = Finding(case, found.describe(), [expected.text, got.text], found)
            (changed if found.fork or found.finish_reasons else drifted).append(finding)
    if not count:
        return Result("skipped", "there was no text to compare")
    what = "tokens and logprobs" if num_scored == count else "text"
    result = Result("passed", f"{count} replies have the same {what}")
    if changed or drifted:
        summary = f"{len(changed)} of {count} replies differ"
        summary += f", and {len(drifted)} more in logprobs alone" if drifted else ""
        result = Result("failed", summary, changed + drifted)
    return result.noting(f"{num_empty} more had no text" if num_empty else "")
