"""How a drafter that has a model samples, and how its picks become a draft."""

from dataclasses import dataclass, field, replace

from seedspec.workers.messages import Draft, Leaf, ProposeEntry, Refusal, RefusalReason
from seedspec.workers.sampling import Proposal, Sampling, Stream
from seedspec_engine.backends.interface import NO_TOKEN, Pick

# Under the ratio rule, the most tokens that a draft is drawn from. Changing it changes replies.
MAX_SUPPORT = 64

NO_ROOM = Refusal(RefusalReason.NO_ROOM, "the whole draft does not fit")


def sampling_for(entry: ProposeEntry, request: Sampling) -> Sampling:
    """Returns the sampling that the drafter picks with.

    Under the ratio rule, a pick's logprobs are the whole distribution that it is drawn from.
    """
    if not entry.with_proposals:
        return request if request.logprobs is None else replace(request, logprobs=None)
    top_k = min(request.top_k or MAX_SUPPORT, MAX_SUPPORT)
    return replace(request, top_k=top_k, logprobs=top_k, sampled_logprobs=True)


def stream_for(entry: ProposeEntry) -> Stream:
    """Returns the stream of noise that the drafter picks with.

    Sharing the target's noise is the coupled rule, and would bias the ratio rule.
    """
    return Stream.DRAFT if entry.with_proposals else Stream.PICK


@dataclass(slots=True)
class DraftBuilder:
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)
    leaves: list[Leaf] = field(default_factory=list)
    proposals: list[Proposal] = field(default_factory=list)

    @property
    def chance(self) -> float:
        """The chance that all of it is right, if its picks came with confidences."""
        return self.chances[-1] if self.chances else 1.0

    def add(self, pick: Pick, with_leaf: bool) -> None:
        if pick.logprobs:
            support, logprobs, _ = zip(*pick.logprobs.top, strict=True)
            self.proposals.append(Proposal(pick.token, support, logprobs))
        if with_leaf and pick.runner_up != NO_TOKEN:
            chance = self.chance * pick.runner_up_confidence
            self.leaves.append(Leaf(len(self.tokens), pick.runner_up, chance))
        if pick.confidence:
            self.chances.append(self.chance * pick.confidence)
        self.tokens.append(pick.token)

    def build(self) -> Draft:
        return Draft(self.tokens, self.chances, self.leaves, self.proposals)
