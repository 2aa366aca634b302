"""Sequence updates, for tests that call a worker with no gateway."""

from seedspec.workers.messages import SequenceSetup, SequenceUpdate
from seedspec.workers.sampling import Sampling
from seedspec.workers.token_log import TokenLog

SAMPLING = Sampling(seed=1, logprobs=1)
PROMPT = list(range(10, 30))


def update(tokens, offset=0, name="one", sampling=SAMPLING):
    setup = None if offset else SequenceSetup(len(PROMPT), sampling)
    return SequenceUpdate(
        name, offset, TokenLog(tokens).prefix_hash(offset), tokens[offset:], setup
    )
