"""How much to draft, from what rounds have cost and how drafts have fared. It does no I/O."""

import math
from dataclasses import dataclass

_LONGEST = 16
_WORTHWHILE = 1.1  # the estimates are noisy, and a drafter that starts late must catch up
_USUAL_ACCEPTANCE = 0.7
_USUAL_FREE_ROWS = 16  # the rows whose arithmetic takes as long as reading the weights
_USUAL_DRAFT_COST = 0.1  # of a target's step


@dataclass(frozen=True, slots=True)
class DraftPlan:
    length: int  # the most tokens for each sequence
    min_confidence: float = 0.0  # a draft ends once its chance of being right falls below this


class StepCost:
    """A step reads all the weights, and does arithmetic for each row. The two overlap, so rows are
    nearly free until there are enough of them. A hypotenuse has that shape.
    """

    def __init__(self, seconds: float, rows: int) -> None:
        self._reading = seconds / math.hypot(1, rows / _USUAL_FREE_ROWS)
        self._per_row = self._reading / _USUAL_FREE_ROWS

    def seconds(self, rows: float) -> float:
        return math.hypot(self._reading, self._per_row * rows)

    def observe(self, seconds: float, rows: int) -> None:
        """Each term takes its share of the blame for the error. One slow step moves them little."""
        expected = self.seconds(rows)
        error = 0.25 * max(-0.5, min(math.log(seconds / expected), 0.5))
        arithmetic = (self._per_row * rows / expected) ** 2
        self._reading *= math.exp(error * (1 - arithmetic))
        self._per_row *= math.exp(error * arithmetic)


class Planner:
    def __init__(self) -> None:
        self._verify: StepCost | None = None
        self._draft: StepCost | None = None
        self._acceptance = _USUAL_ACCEPTANCE  # of a drafted token, if those before it were accepted

    def observe_verify(self, seconds: float, rows: int) -> None:
        self._verify = self._verify or StepCost(seconds, rows)
        self._verify.observe(seconds, rows)

    def observe_draft_step(self, seconds: float, rows: int) -> None:
        self._draft = self._draft or StepCost(seconds, rows)
        self._draft.observe(seconds, rows)

    def observe_verdict(self, num_drafted: int, num_accepted: int) -> None:
        for index in range(min(num_accepted + 1, num_drafted)):
            self._acceptance += 0.02 * ((index < num_accepted) - self._acceptance)

    def plan(self, streams: int) -> DraftPlan:
        """The plan that should commit the most tokens a second. Call it once a round."""
        if not (verify := self._verify) or not streams:
            return DraftPlan(0)
        acceptance = self._acceptance
        step = (
            self._draft.seconds(streams)
            if self._draft
            else _USUAL_DRAFT_COST * verify.seconds(streams)
        )

        def rate(length: int) -> float:
            tokens = streams * sum(acceptance**count for count in range(length + 1))
            return tokens / (verify.seconds(streams * (length + 1)) + length * step)

        best = max(range(_LONGEST + 1), key=rate)
        if rate(best) < _WORTHWHILE * rate(0):
            # With no drafts there is no news, so old news fades until drafting is tried again.
            self._acceptance += 0.005 * (_USUAL_ACCEPTANCE - acceptance)
            if self._draft and step > _USUAL_DRAFT_COST * verify.seconds(streams):
                self._draft.observe(0.98 * step, streams)
            return DraftPlan(0)
        # One more token pays if its chance beats what its row and its step would otherwise commit.
        rows = streams * (best + 1)
        row = verify.seconds(rows + 1) - verify.seconds(rows)
        break_even = rate(best) * (row + step / streams)
        return DraftPlan(min(3 * best, _LONGEST), min(break_even / acceptance, 0.9))
