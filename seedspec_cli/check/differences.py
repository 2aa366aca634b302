"""Where two replies first part, and how far apart they are there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from seedspec_cli.check.replies import Reply, Token

_CONTEXT = 30  # characters


@dataclass(frozen=True)
class Fork:
    """The first place where the output differs. A side that has ended there is None."""

    unit: str  # "token", or "character" where there are no logprobs
    position: int
    after: str
    expected: str | None
    got: str | None
    logprob_gap: float | None = None  # between the two tokens, in one reply's distribution

    def describe(self) -> str:
        sides = ["the end" if each is None else repr(each) for each in (self.expected, self.got)]
        gap = "" if self.logprob_gap is None else f", {self.logprob_gap:.3g} apart in logprob"
        return f"{self.unit} {self.position}, after {self.after!r}: {' became '.join(sides)}{gap}"


@dataclass(frozen=True)
class Drift:
    """The first token, up to any fork, whose logprobs differ."""

    position: int
    logprob_gap: float | None  # the largest, between two values for one token

    def describe(self) -> str:
        gap = (
            ", where a value is missing"
            if self.logprob_gap is None
            else f", by {self.logprob_gap:.3g}"
        )
        return f"logprobs first differ at token {self.position}{gap}"


@dataclass(frozen=True)
class Difference:
    fork: Fork | None
    drift: Drift | None
    finish_reasons: tuple[str | None, str | None] | None = None  # if only they differ

    def describe(self) -> str:
        parts = [self.fork.describe() if self.fork else "the same tokens"]
        if self.finish_reasons:
            parts.append("the finish reason {!r} became {!r}".format(*self.finish_reasons))
        return "; ".join([*parts, self.drift.describe()] if self.drift else parts)


def difference(expected: Reply, got: Reply) -> Difference | None:
    """Logprobs are compared exactly. It is a difference too if only one has them."""
    fork = drift = None
    if expected.tokens and got.tokens:
        fork = _token_fork(expected.tokens, got.tokens)
        shared = fork.position + 1 if fork else None
        drift = _drift(expected.tokens[:shared], got.tokens[:shared])
    elif expected.tokens or got.tokens:
        drift = Drift(0, None)
    fork = fork or _text_fork(expected.text, got.text)
    if not fork and expected.finish_reason != got.finish_reason:
        return Difference(None, drift, (expected.finish_reason, got.finish_reason))
    return Difference(fork, drift) if fork or drift else None


def _token_fork(expected: Sequence[Token], got: Sequence[Token]) -> Fork | None:
    for position, (ours, theirs) in enumerate(zip_longest(expected, got)):
        if not (ours and theirs and ours.text == theirs.text):
            after = "".join(token.text for token in expected[:position])[-_CONTEXT:]
            gap = _gap(ours, theirs) if ours and theirs else None
            first, second = (each.text if each else None for each in (ours, theirs))
            return Fork("token", position, after, first, second, gap)
    return None


def _gap(one: Token, other: Token) -> float | None:
    """Returns how far apart in logprob the two tokens at a fork were.

    If neither lists the other among its likeliest, their own logprobs are all there is.
    """
    for chosen, rival in [(one, other), (other, one)]:
        if (listed := dict(chosen.top).get(rival.text)) is not None:
            return _finite(abs(chosen.logprob - listed))
    return _finite(abs(one.logprob - other.logprob))


def _drift(expected: Sequence[Token], got: Sequence[Token]) -> Drift | None:
    for position, (ours, theirs) in enumerate(zip(expected, got, strict=False)):
        first, second = (dict([*it.top, (it.text, it.logprob)]) for it in (ours, theirs))
        pairs = [(first[text], second[text]) for text in first.keys() & second.keys()]
        # A float's repr round-trips, and a NaN's equals itself.
        if gaps := [abs(a - b) for a, b in pairs if repr(a) != repr(b)]:
            return Drift(position, max(gaps) if all(map(math.isfinite, gaps)) else None)
        if ours.text == theirs.text and ours.top and theirs.top and repr(ours) != repr(theirs):
            return Drift(position, None)
    return None


def _text_fork(expected: str, got: str) -> Fork | None:
    for position, (ours, theirs) in enumerate(zip_longest(expected, got)):
        if ours != theirs:
            first, second = (text[position:][:_CONTEXT] or None for text in (expected, got))
            return Fork("character", position, expected[:position][-_CONTEXT:], first, second)
    return None


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
