"""Both samplers against docs/sampling.md, which `edited` and `survivors` follow line by line."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from seedspec.workers.sampling import Sampling
from seedspec_engine.backends.cpu import _native
from seedspec_engine.backends.cpu.backend import native_proposal, read_pick
from seedspec_engine.backends.cpu.slots import NativeSlots
from seedspec_engine.backends.interface import NO_TOKEN, LeafRow, PickContext, Segment
from seedspec_engine.backends.reference import noise, sampler
from tests.support.cpu import NATIVE_PATHS
from tests.support.picks import cases
from tests.support.services import engine

ONES = 0xFFFFFFFF
SAMPLERS = [*NATIVE_PATHS, "reference"]

# Counter, key and output, from the known answers that Random123 publishes for Philox4x32-10.
PHILOX_VECTORS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([ONES] * 4, [ONES] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def pick(which, logits, sampling, position=0, context=None):
    logits, context = torch.tensor(logits, dtype=torch.float32), context or PickContext()
    if which == "reference":
        return sampler.pick(logits, sampling, context, 0, position)
    counted = len(context.history) // 2  # so that both kinds of token are penalised
    slot = NativeSlots(len(logits), 0).update(None, sampling, context, counted)
    proposal = native_proposal(context.proposals[0]) if context.proposals else None
    recent = context.history[counted:]
    picked = _native.pick(which, logits.numpy(), slot, recent, context.masks, position, proposal)
    return read_pick(picked, sampling)


def gumbel(word):
    return -math.log(-math.log((word + 0.5) / 2**32))


def word_of(sampling, position, token, stream):
    key = sampling.seed % 2**32, sampling.seed % 2**64 >> 32
    return _native.philox([token // 4, position, sampling.choice, stream], *key)[token % 4]


def edited(raw, sampling, context, allowed):
    """Each step is rounded to float32."""
    logits, history = list(map(np.float32, raw)), list(context.history)
    for token, amount in sampling.logit_bias:
        logits[token] += amount
    for token in set(history):
        penalty = sampling.repetition_penalty
        logits[token] = logits[token] / penalty if logits[token] > 0 else logits[token] * penalty
        if count := history[context.prompt_length :].count(token):
            logits[token] -= sampling.frequency_penalty * count
            logits[token] -= sampling.presence_penalty
    return [float(logit) if ok else -math.inf for logit, ok in zip(logits, allowed, strict=True)]


def survivors(logits, sampling):
    """The scaled logits of the tokens that can be picked, best first."""
    kept = sorted(range(len(logits)), key=lambda token: (-logits[token], token))
    if sampling.temperature == 0:
        return {kept[0]: 0.0}
    scaled = [(logit - max(logits)) / sampling.temperature for logit in logits]
    kept = [token for token in kept if logits[token] > -math.inf][: sampling.top_k or None]
    if sampling.top_p < 1:
        masses = [math.floor(math.exp(scaled[token]) * 2**40) for token in kept]
        needed = sampling.top_p * sum(masses)
        kept = kept[: next(n for n in range(1, len(kept) + 1) if sum(masses[:n]) >= needed)]
    return {token: scaled[token] for token in kept if math.exp(scaled[token]) >= sampling.min_p}


@pytest.mark.parametrize(("counter", "key", "expected"), PHILOX_VECTORS)
def test_philox_gives_the_published_vectors(counter, key, expected):
    assert _native.philox(counter, *key) == expected
    assert [int(word) for word in noise.philox(torch.tensor(counter), *key)] == expected


@pytest.mark.parametrize("word", [0, 1, 2**31, 0x5E2D58D8, ONES - 1, ONES])
def test_noise_is_finite_and_right_at_the_extremes(word):
    for value in (_native.gumbel(word), float(noise.gumbel(torch.tensor(word)))):
        assert value == pytest.approx(gumbel(word), abs=1e-12)
        assert -3.2 < value < 22.9


def test_a_masked_token_with_the_best_noise_loses_to_one_with_the_worst(monkeypatch):
    words = torch.tensor([ONES, 0, ONES, ONES])
    monkeypatch.setattr(sampler, "words", lambda *_: words)
    assert pick("reference", [-math.inf, -1e30, -math.inf, -math.inf], Sampling(0)).token == 1


@pytest.mark.parametrize("which", SAMPLERS)
@pytest.mark.parametrize("temperature", [1e-30, 1, 1e38])
def test_a_masked_token_never_wins(which, temperature):
    logits = [-math.inf] * 200
    logits[77] = logits[150] = -1e30
    sampling = [Sampling(seed, temperature=temperature, top_k=seed % 5) for seed in range(40)]
    assert {pick(which, logits, each).token for each in sampling} == {77, 150}


@pytest.mark.parametrize("which", SAMPLERS)
@pytest.mark.parametrize("logits", [[0, math.nan, 1], [0, math.inf], [-math.inf] * 3])
def test_unusable_logits_give_no_token(which, logits):
    for temperature in (0, 1):
        assert pick(which, logits, Sampling(0, temperature=temperature)).token == NO_TOKEN


def race(scaled, sampling, position, stream):
    scores = {t: x + gumbel(word_of(sampling, position, t, stream)) for t, x in scaled.items()}
    return max(scores, key=lambda token: (scores[token], -token))


def judged(kept, proposal, sampling, position):
    total = sum(map(math.exp, kept.values()))
    target_probs = {token: math.exp(scaled) / total for token, scaled in kept.items()}
    draft_probs = dict(zip(proposal.support, map(math.exp, proposal.logprobs), strict=True))
    chance = (word_of(sampling, position, 0, stream=2) + 0.5) / 2**32
    if chance < target_probs.get(proposal.token, 0) / draft_probs[proposal.token]:
        return proposal.token
    residual = {token: prob - draft_probs.get(token, 0) for token, prob in target_probs.items()}
    return race({t: math.log(x) for t, x in residual.items() if x > 0}, sampling, position, 3)


@pytest.mark.parametrize("which", SAMPLERS)
@settings(max_examples=300)
@given(cases())
def test_picks_follow_the_specification(which, case):
    raw, sampling, context, allowed, position = case
    picked = pick(which, raw, replace(sampling, with_support=True), position, context)
    kept = survivors(edited(raw, sampling, context, allowed), sampling)
    assert list(picked.support) == sorted(kept)
    if context.proposals:
        assert picked.token == judged(kept, context.proposals[0], sampling, position)
    else:
        assert picked.token == race(kept, sampling, position, context.stream)

    described = kept if sampling.sampled_logprobs else dict(enumerate(raw))
    log_total = math.log(sum(map(math.exp, described.values())))
    exact = {t: pytest.approx(x - log_total, abs=2e-6, rel=2e-7) for t, x in described.items()}
    best = sorted(described, key=lambda token: -described[token])[: sampling.logprobs]
    assert picked.logprobs.logprob == exact[picked.token]
    assert [top[:2] for top in picked.logprobs.top] == [(token, exact[token]) for token in best]


@pytest.mark.parametrize("which", SAMPLERS)
def test_logprobs_are_finite_at_the_smallest_temperature(which):
    sampling = Sampling(0, temperature=2.0**-126, logprobs=3, sampled_logprobs=True)
    top = pick(which, [0, -50, -math.inf], sampling).logprobs.top
    assert [each[:2] for each in top] == [(0, 0.0), (1, -torch.finfo(torch.float32).max)]


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_step_gives_a_support_to_the_picks_and_leaves_that_ask(target, backend):
    loaded, usual = engine(target, backend=backend).backend, Sampling(0, top_k=5, vocab_limit=99)

    def rows(**changes):
        sampling, leaves = replace(usual, **changes), [LeafRow(3, 9, [1])]
        asked = Segment([5, 6, 7, 8], 0, [0], 2, sampling, scored_tokens=[7], leaves=leaves)
        (output,) = loaded.step([asked])
        return [*output.scores, *output.picks, *output.leaves]

    scored, *picked = rows(logprobs=9, sampled_logprobs=True)
    expected = [[], *(sorted(top.token_id for top in it.logprobs.top) for it in picked)]
    assert [len(ids) for ids in expected] == [0, 5, 5, 5]
    assert [list(it.support) for it in rows(with_support=True)] == expected
    assert [it.token for it in rows(with_support=True)] == [it.token for it in [scored, *picked]]
    assert not any(it.support for it in [scored, *picked])
