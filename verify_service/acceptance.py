"""Rejection sampling by shared noise.

The target's pick at a position is a function of its logits and the request's noise alone. A draft
token is accepted if it is that pick, so what comes out is the target's own sequence, whatever was
drafted. The drafter picks with the same noise, which makes agreement likely.
(Daliri, Musco and Suresh, "Coupling without Communication".)
"""

from collections.abc import Sequence


def count_accepted(draft: Sequence[int], target_picks: Sequence[int]) -> int:
    """`target_picks[i]` is the target's token after `draft[:i]`."""
    for index, token in enumerate(draft):
        if token != target_picks[index]:
            return index
    return len(draft)
