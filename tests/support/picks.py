"""Random inputs to one pick."""

import math

import numpy as np
from hypothesis import strategies as st

from seedspec.workers.sampling import Proposal, Sampling, Stream
from seedspec_engine.backends.interface import PickContext


@st.composite
def proposals(draw, tokens):
    """Its probabilities are no simple fractions, so that none is within rounding of a target's."""
    weights = draw(st.dictionaries(tokens, st.integers(1, 9), min_size=1, max_size=5))
    shares = [math.sqrt(weight + 0.1 * index) for index, weight in enumerate(weights.values())]
    logprobs = [float(np.float32(math.log(share / sum(shares)))) for share in shares]
    return Proposal(draw(st.sampled_from([*weights])), [*weights], logprobs)


@st.composite
def cases(draw):
    eighths = st.integers(-60, 20).map(lambda n: n / 8)  # so that ties are common
    raw = draw(st.lists(eighths, min_size=1, max_size=70))
    tokens = st.integers(0, len(raw) - 1)
    sampling = Sampling(
        seed=draw(st.integers(-(2**63), 2**63 - 1)),
        choice=draw(st.integers(0, 3)),
        temperature=draw(st.sampled_from([0, 0.25, 1, 4])),
        top_k=draw(st.sampled_from([0, 0, 1, 3, 100])),
        top_p=draw(st.sampled_from([1, 1, 0.5, 0.875, 2**-20])),
        min_p=draw(st.sampled_from([0, 0, 0.125, 1])),
        logprobs=draw(st.integers(0, 4)),
        sampled_logprobs=draw(st.booleans()),
        presence_penalty=draw(st.sampled_from([0, 0.75, -1])),
        frequency_penalty=draw(st.sampled_from([0, 0.5, -0.25])),
        repetition_penalty=draw(st.sampled_from([1, 1.5, 0.75])),
        logit_bias=tuple(sorted(draw(st.dictionaries(tokens, eighths, max_size=3)).items())),
    )
    history = draw(st.lists(tokens, max_size=12))
    masked = draw(st.sets(tokens, max_size=len(raw) - 1))
    allowed = [token not in masked for token in range(len(raw))]
    bits = np.array([allowed + [False] * (-len(raw) % 32)])
    masks = np.packbits(bits, axis=1, bitorder="little").view(np.uint32) if masked else None
    context = PickContext(
        history,
        draw(st.integers(0, len(history))),
        masks,
        stream=draw(st.sampled_from([Stream.PICK, Stream.DRAFT])),
        proposals=draw(st.lists(proposals(tokens), max_size=1)),
    )
    return raw, sampling, context, allowed, len(history) or draw(st.integers(0, 2**20))
