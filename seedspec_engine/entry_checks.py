"""What a worker checks of an entry. A backend rejects a whole step for one bad segment, so none
may get that far.
"""

import math
from collections.abc import Sequence
from itertools import chain

from seedspec.parameters import SAMPLED
from seedspec.workers.messages import SequenceUpdate
from seedspec.workers.sampling import Proposal, Sampling


def problem_with(update: SequenceUpdate, vocab_size: int, context_length: int) -> str | None:
    if not update.tokens:
        return "it has no tokens"
    named = [*update.tokens, *update.reusable]
    if not 0 <= min(named) <= max(named) < vocab_size:
        return f"a token id is outside the vocabulary of {vocab_size}"
    if max(update.offset + len(update.tokens), len(update.reusable)) > context_length:
        return f"it runs past the context of {context_length} tokens"
    if update.setup is None:
        return "offset is 0, but there is no setup" if update.offset == 0 else None
    if update.setup.prompt_length >= 2**31:
        return "its prompt length is out of range"
    sampling, constraints = update.setup.sampling, update.setup.constraints
    named = [*constraints.end_token_ids, *(token for token, _ in sampling.logit_bias)]
    named += chain(constraints.allowed_token_ids, *constraints.bad_words)
    if budget := constraints.thinking_budget:
        named += budget.forced_token_ids
    if (
        not (_in_range(sampling) and all(constraints.bad_words))
        or max(named, default=0) >= vocab_size
    ):
        return "a sampling parameter is out of range"
    return None


def problem_with_proposals(draft: Sequence[int], proposals: Sequence[Proposal]) -> str | None:
    proposed = [proposal.token for proposal in proposals]
    if proposals and list(draft) not in (proposed, proposed[:-1]):
        return "its proposals are not of its draft"
    for proposal in proposals:
        support, logprobs = proposal.support, proposal.logprobs
        if not len({*support}) == len(support) == len(logprobs) or proposal.token not in support:
            return "a proposal's support is not a set that holds its token, with a logprob for each"
        if not all(each <= 0 for each in logprobs) or abs(sum(map(math.exp, logprobs)) - 1) > 1e-3:
            return "a proposal's probabilities do not add up to 1"
    return None


def _in_range(sampling: Sampling) -> bool:
    counts = sampling.top_k, sampling.logprobs or 0, sampling.vocab_limit
    return all(0 <= count < 2**31 for count in counts) and all(
        parameter.allows_rounded(getattr(sampling, parameter.name)) for parameter in SAMPLED
    )
