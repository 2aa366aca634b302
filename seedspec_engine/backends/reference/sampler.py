"""From one row of logits to a token and its logprobs. docs/sampling.md specifies the rule."""

import math

import numpy as np
import torch
from torch import Tensor

from seedspec.types import TokenLogprobs, TopLogprob
from seedspec.workers.sampling import Proposal, Sampling, Stream
from seedspec_engine.backends.interface import NO_TOKEN, Pick, PickContext
from seedspec_engine.backends.reference import exact
from seedspec_engine.backends.reference.noise import gumbel, uniform, words


def pick(raw: Tensor, sampling: Sampling, context: PickContext, index: int, position: int) -> Pick:
    """Chooses the token at `position` from [vocab] fp32 logits. Its mask is number `index`."""
    limit = sampling.vocab_limit or None
    raw, logits = raw[:limit], _edit(raw, sampling, context, index, position)[:limit]
    if not (raw.max().isfinite() and logits.max().isfinite()):
        return Pick(NO_TOKEN)
    ranking = _rank(logits)
    temperature = sampling.temperature or 1.0
    scaled = (logits.double() - logits.max().double()) / temperature
    kept = _truncate(ranking, scaled, sampling) if sampling.temperature else ranking[:1]
    dropped = torch.ones_like(logits, dtype=torch.bool).index_fill(0, kept, False)

    draws = gumbel(words(sampling.seed, sampling.choice, context.stream, position, len(logits)))
    scores = (scaled + draws).masked_fill(dropped, -math.inf)
    token = int(scores.argmax())
    if index < len(context.proposals):
        weights = exact.exp(scaled).masked_fill(dropped, 0.0)
        token = _judge(context.proposals[index], weights, sampling, position)
    if sampling.sampled_logprobs:
        picked = _report(logits.masked_fill(dropped, -math.inf), temperature, token, sampling)
    else:
        picked = _report(raw, 1.0, token, sampling)
    if sampling.with_support:
        picked.support = torch.where(~dropped & logits.isfinite())[0].tolist()
    if not context.with_confidence:
        return picked
    shares = (scores if sampling.temperature else scaled).softmax(0)
    confidence, shares[token] = float(shares[token]), 0
    second = float(shares.max())
    runner_up = int(shares.argmax()) if second else NO_TOKEN
    return Pick(token, picked.logprobs, confidence, runner_up, second, picked.support)


def score(raw: Tensor, token: int, sampling: Sampling) -> Pick:
    return _report(raw, 1.0, token, sampling) if raw.max().isfinite() else Pick(NO_TOKEN)


def _judge(proposal: Proposal, weights: Tensor, sampling: Sampling, position: int) -> int:
    """Applies the ratio rule: returns the proposed token, or else one from the residual."""
    seed, choice, token = sampling.seed, sampling.choice, proposal.token
    target_probs, draft_probs = weights / exact.total(weights), torch.zeros_like(weights)
    draft_probs[list(proposal.support)] = exact.exp(torch.tensor(proposal.logprobs))
    chance = uniform(words(seed, choice, Stream.ACCEPT, position, 1))
    if token in proposal.support and chance * draft_probs[token] < target_probs[token]:
        return token
    residual = target_probs - draft_probs
    if not (residual > 0).any():  # the two distributions differ only by rounding
        return int(weights.argmax())
    draws = gumbel(words(seed, choice, Stream.RESAMPLE, position, len(weights)))
    return int(torch.where(residual > 0, exact.log(residual) + draws, -math.inf).argmax())


def _edit(
    raw: Tensor, sampling: Sampling, context: PickContext, index: int, position: int
) -> Tensor:
    logits = raw.clone()
    if sampling.logit_bias:
        tokens, amounts = zip(*sampling.logit_bias, strict=True)
        logits[torch.tensor(tokens)] += torch.tensor(amounts)
    if sampling.has_penalties:
        history = torch.tensor(context.history[:position], dtype=torch.int64)
        penalty = torch.full_like(logits, sampling.repetition_penalty)
        logits[history] = torch.where(logits > 0, logits / penalty, logits * penalty)[history]
        counts = history[context.prompt_length :].bincount(minlength=len(logits)).float()
        logits -= counts * sampling.frequency_penalty
        logits -= counts.sign() * sampling.presence_penalty
    if context.masks is not None:
        allowed = np.unpackbits(context.masks[index].view(np.uint8), bitorder="little")
        logits[torch.from_numpy(allowed[: len(logits)] == 0)] = -math.inf
    return logits


def _rank(logits: Tensor) -> Tensor:
    """Returns the token ids, best first. Of equals, the lowest id is first."""
    return logits.argsort(descending=True, stable=True)


def _report(logits: Tensor, temperature: float, token: int, sampling: Sampling) -> Pick:
    if sampling.logprobs is None:
        return Pick(token)
    scaled = (logits.double() - logits.max().double()) / temperature
    precise = scaled - exact.log(exact.total(exact.exp(scaled)))
    logprobs = precise.clamp(min=torch.finfo(torch.float32).min).float()
    best = _rank(logits)[: sampling.logprobs]
    best = best[logits[best].isfinite()]
    top = tuple(map(TopLogprob, best.tolist(), logprobs[best].tolist()))
    return Pick(token, TokenLogprobs(token, float(logprobs[token]), top))


def _truncate(ranking: Tensor, scaled: Tensor, sampling: Sampling) -> Tensor:
    """Returns the ids that top_k, top_p and min_p let through."""
    kept = ranking[: sampling.top_k or None]
    weights = exact.exp(scaled)  # each token's probability over the likeliest token's
    if sampling.top_p < 1:
        mass = (weights[kept] * 2.0**40).long().cumsum(0).double()  # integers, so it is exact
        kept = kept[: int((mass < sampling.top_p * mass[-1]).sum()) + 1]
    return kept[weights[kept] >= sampling.min_p]
