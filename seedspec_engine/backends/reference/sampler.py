"""From one row of logits to a token and its logprobs. docs/sampling.md specifies the rule."""

import math

import torch
from torch import Tensor

from seedspec.protocol import Sampling
from seedspec.types import TokenLogprobs, TopLogprob
from seedspec_engine.backends.interface import NO_TOKEN, Pick
from seedspec_engine.backends.reference import ops
from seedspec_engine.backends.reference.noise import COUPLED_STREAM, noise


def pick(logits: Tensor, sampling: Sampling, position: int) -> Pick:
    """Chooses the token at `position` from [vocab] fp32 logits."""
    if not logits.max().isfinite():
        return Pick(NO_TOKEN)
    gaps = logits.double() - logits.max().double()
    ranking = logits.argsort(descending=True, stable=True)  # of equals, the lowest id first

    token = int(ranking[0])
    if sampling.temperature > 0:
        scaled = gaps / sampling.temperature
        kept = _truncate(ranking, scaled, sampling)
        draws = noise(sampling.seed, sampling.choice, COUPLED_STREAM, position, len(logits))
        scores = torch.full_like(scaled, -math.inf)
        scores[kept] = (scaled + draws)[kept]
        token = int(scores.argmax())
    if sampling.logprobs is None:
        return Pick(token)

    logprobs = (gaps - ops.log(ops.total(ops.exp(gaps)))).float()
    best = ranking[: sampling.logprobs]
    top = tuple(map(TopLogprob, best.tolist(), logprobs[best].tolist()))
    return Pick(token, TokenLogprobs(token, float(logprobs[token]), top))


def _truncate(ranking: Tensor, scaled: Tensor, sampling: Sampling) -> Tensor:
    """The ids that top_k, top_p and min_p let through."""
    kept = ranking[: sampling.top_k or None]
    weights = ops.exp(scaled)  # each token's probability over the likeliest token's
    if sampling.top_p < 1:
        mass = (weights[kept] * 2.0**40).long().cumsum(0).double()  # integers, so it is exact
        kept = kept[: int((mass < sampling.top_p * mass[-1]).sum()) + 1]
    return kept[weights[kept] >= sampling.min_p]
