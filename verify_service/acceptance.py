"""The two acceptance rules. Under both, a drafted token is accepted if it is the target's pick.

Coupled: the pick is a function of the target's logits and the request's noise alone, so what comes
out is the target's own sequence, whatever was drafted. The drafter picks with the same noise, which
makes agreement likely. (Daliri, Musco and Suresh, "Coupling without Communication".)

Ratio: the pick is the drafted token with probability min(1, target_prob / draft_prob), and
otherwise comes from the residual distribution. That needs the logits, so each backend's sampler
does it, given the draft's proposals.
"""

from collections.abc import Sequence

from seedspec.workers.sampling import Proposal


def count_accepted(draft: Sequence[int], target_picks: Sequence[int]) -> int:
    """Returns how many of the draft's first tokens are the target's picks.

    `target_picks[i]` is the target's token after `draft[:i]`.
    """
    for index, token in enumerate(draft):
        if token != target_picks[index]:
            return index
    return len(draft)


def clip_to_vocabulary(proposal: Proposal, vocab_size: int) -> Proposal:
    """Drops the padding ids that a speculator may draw. The target gives them no probability."""
    if max(proposal.support) < vocab_size:
        return proposal
    kept = [index for index, token in enumerate(proposal.support) if token < vocab_size]
    return Proposal(
        min(proposal.token, vocab_size),
        [proposal.support[index] for index in kept],
        [proposal.logprobs[index] for index in kept],
    )
