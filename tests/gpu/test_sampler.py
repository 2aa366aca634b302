"""The sampling kernels against the reference sampler, which test_sampling.py holds to the docs."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings

from seedspec.workers.sampling import Proposal, Sampling
from seedspec_engine.backends.cuda.counts import Counts, Past, Tally
from seedspec_engine.backends.cuda.edits import Edits
from seedspec_engine.backends.cuda.kernels import noise
from seedspec_engine.backends.cuda.rows import Row
from seedspec_engine.backends.cuda.sampler import Sampler
from seedspec_engine.backends.interface import NO_TOKEN, PickContext
from seedspec_engine.backends.reference import noise as reference_noise
from seedspec_engine.backends.reference import sampler as reference
from tests.gpu.support import PENALIZED, assert_same_bits, normal
from tests.support.picks import cases

VOCAB = 9001  # two blocks and a bit


def with_past(row):
    """The last three tokens of its history are recent, and the others are counted."""
    if not row.sampling.has_penalties:
        return row
    history = row.context.history[: row.position]
    start = max(len(history) - 3, 0)
    return replace(row, past=Past(Tally(), row.context, start), recent=history[start:])


def sample(device, logits, rows):
    """The logits are padded with what would win every time."""
    wide = torch.nn.functional.pad(logits, (0, 3), value=1e9).to(device.location)
    counts = Counts(len(rows), logits.shape[1], device)
    sampled = Sampler([*map(with_past, rows)], counts, device).sample(wide)
    device.wait()
    return sampled.read()


def assert_as_the_reference(picked, logits, row):
    if row.scored_token is None:
        expected = reference.pick(logits, row.sampling, row.context, row.index, row.position)
    else:
        expected = reference.score(logits, row.scored_token, row.sampling)
    assert (picked.token, picked.runner_up) == (expected.token, expected.runner_up)
    assert [*picked.support] == [*expected.support]
    for name in ("confidence", "runner_up_confidence"):
        assert getattr(picked, name) == pytest.approx(getattr(expected, name), abs=0.005)
    if expected.logprobs is None:
        assert picked.logprobs is None
        return
    ours, theirs = (
        [(it.token_id, it.logprob) for it in (p.logprobs, *p.logprobs.top)]
        for p in (picked, expected)
    )
    assert ours == [(token, pytest.approx(value, abs=5e-6, rel=1e-6)) for token, value in theirs]


@triton.jit
def _draw(seed, words, exact, rough):
    at = tl.arange(0, 64)
    key = (tl.load(seed), tl.full([], 131071, tl.int64), tl.full([], 5, tl.int64))
    tl.store(words + at, noise.words(key, 3, 128, 64).to(tl.int64))
    given = tl.load(words + 64 + at).to(tl.uint32)
    tl.store(exact + at, noise.gumbel(given))
    tl.store(rough + at, noise.rough_gumbel(given))


@pytest.mark.parametrize("seed", [0, -1, 2**32 + 1, -(2**63)])
def test_the_noise_is_the_cpus_stream_and_finite_at_the_extremes(device, seed):
    extremes = [word for bits in range(32) for word in (2**bits - 1, 2**32 - 2**bits)]
    words = torch.tensor([0] * 64 + extremes, device=device.location)
    exact, rough = (torch.empty(64, dtype=torch.float64, device=device.location) for _ in range(2))
    _draw[1,](torch.tensor([seed], device=device.location), words, exact, rough)
    assert words[:64].tolist() == reference_noise.words(seed, 5, 3, 131071, 192)[128:].tolist()
    expected = reference_noise.gumbel(torch.tensor(extremes))
    torch.testing.assert_close(exact.cpu(), expected, atol=1e-12, rtol=0)
    assert (rough.cpu() - expected).abs().max() < noise.ROUGH_ERROR.value / 4


@settings(max_examples=1000 if torch.cuda.is_available() else 80, derandomize=True, deadline=None)
@given(case=cases())
def test_small_vocabularies_with_many_ties(device, case):
    raw, sampling, context, _, position = case
    logits = torch.full([70], -math.inf)  # one size, so one compilation
    logits[: len(raw)] = torch.tensor(raw)
    if context.masks is not None:
        context = replace(context, masks=np.pad(context.masks, [(0, 0), (0, 3)])[:, :3])
    row = Row(replace(sampling, with_support=position % 3 > 0), context, 0, position)
    assert_as_the_reference(sample(device, logits[None], [row])[0], logits, row)


def test_a_mixed_batch_over_several_blocks_has_each_rows_lone_bits(device):
    rng, logits = random.Random(0), 3 * normal(9, VOCAB)
    masks = np.random.default_rng(0).integers(2**32, size=(2, 282), dtype=np.uint32)
    history = [*logits[5].topk(3).indices.tolist(), *rng.choices(range(VOCAB), k=6)]

    def proposal(row):
        values, support = (logits[row] + normal(VOCAB, seed=row)).topk(20)
        return [Proposal(int(support[1]), support.tolist(), values.log_softmax(0).tolist())]

    kinds = [
        ({"temperature": 0, "logprobs": 20}, PickContext(with_confidence=True)),
        ({"temperature": 5}, PickContext(with_confidence=True)),
        ({"top_k": 64, "logprobs": 64, "sampled_logprobs": True}, PickContext()),
        ({"top_p": 0.9, "min_p": 0.01, "logprobs": 0}, PickContext(with_confidence=True)),
        ({"temperature": 0.7, "logprobs": 1}, PickContext(masks=masks)),
        ({"repetition_penalty": 3.0, "logit_bias": ((9000, 9.0),)}, PickContext(history, 2)),
        ({"logprobs": 2, "sampled_logprobs": True}, PickContext(proposals=proposal(6))),
        ({"top_k": 3}, PickContext(proposals=proposal(7))),
    ]
    rows = [Row(Sampling(rng.getrandbits(63), **it), context, 0, 9) for it, context in kinds]
    rows.append(
        Row(Sampling(0, logprobs=3, sampled_logprobs=True), PickContext(masks=masks), -1, 9, 8999)
    )
    for row in rows[:2] + rows[3:]:
        row.sampling = replace(row.sampling, with_support=True)
    for index, picked in enumerate(sample(device, logits, rows)):
        assert_as_the_reference(picked, logits[index], rows[index])
        assert repr(sample(device, logits[index, None], [rows[index]])) == repr([picked])


def test_edited_logits_have_the_references_bits(device):
    rng, logits = random.Random(0), normal(2, VOCAB)
    history = [*rng.choices(range(VOCAB), k=3000), 9000, 9000, 4]
    biases = tuple((token, rng.uniform(-5, 5)) for token in range(0, VOCAB, 30))
    sampling = replace(PENALIZED, logit_bias=biases)
    rows = [Row(sampling, PickContext(history, prompt), 0, 3003) for prompt in (1000, 3001)]
    edits = Edits([*map(with_past, rows)], Counts(2, VOCAB, device), device)
    for edited, raw, row in zip(edits.apply(logits.to(device.location)), logits, rows, strict=True):
        assert_same_bits(edited, reference._edit(raw, sampling, row.context, 0, row.position))


def test_unusable_logits_give_no_token_and_harm_no_neighbour(device):
    logits = torch.tensor(
        [[0, math.nan, 1], [0, math.inf, 0], [-math.inf] * 3, [0, 50, 0], [0, 50, 0]]
    )
    hiding = PickContext(masks=np.array([[0b101]], np.uint32))
    nothing = PickContext(masks=np.array([[0]], np.uint32))
    contexts = [hiding, PickContext(), PickContext(), nothing, PickContext()]
    sampling = Sampling(0, logprobs=1, with_support=True)
    picks = sample(device, logits, [Row(sampling, it, 0, 1) for it in contexts])
    assert [[*pick.support] for pick in picks] == [[]] * 4 + [[0, 1, 2]]
    assert [pick.token for pick in picks] == [NO_TOKEN] * 4 + [1]


@pytest.mark.parametrize("temperature", [1e-46, 2.0**-126, 1e38])
def test_extreme_temperatures(device, temperature):
    logits = torch.tensor([-math.inf, -1e30, -1e30, -2e30, -math.inf])
    sampling = Sampling(0, temperature=temperature, logprobs=3, sampled_logprobs=True)
    rows = [Row(replace(sampling, seed=seed), PickContext(), 0, 1) for seed in range(6)]
    for picked, row in zip(sample(device, logits.expand(6, -1), rows), rows, strict=True):
        rounded = replace(row.sampling, temperature=float(np.float32(temperature)))
        assert_as_the_reference(picked, logits, replace(row, sampling=rounded))
