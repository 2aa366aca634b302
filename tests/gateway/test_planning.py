"""The planner, fed the timings of measured machines and of simulated ones."""

import math
import random
from functools import cache

import numpy as np
import pytest

from gateway.rounds.planning import DraftPlan, Planner, Sparsity, StepCost
from seedspec.workers.messages import Draft, Leaf
from seedspec.workers.processors import Processors

# Milliseconds by rows, from benchmarks/steps.py: SmolLM2-1.7B on two Zen 4 cores.
MEASURED = {
    "bf16": {1: 110, 2: 114, 4: 124, 6: 121, 8: 162, 12: 159, 16: 208, 128: 1454},
    "int8": {1: 50, 2: 49, 4: 69, 6: 81, 8: 105, 12: 156, 16: 208, 128: 1623},
}


def machine(free_rows):
    """A roofline: a step takes as long as the longer of its reading and its arithmetic."""
    return lambda rows: 0.1 * max(1, rows / free_rows)


def measured(name):
    rows, milliseconds = zip(*MEASURED[name].items(), strict=True)
    return lambda count: np.interp(count, rows, milliseconds) / 1000


def mixture(experts, top_k, expert_share):
    """A roofline whose reading is found by routing rows at random, in 200 layers."""

    @cache
    def seconds(rows):
        rng = random.Random(rows)
        layers = [[rng.sample(range(experts), top_k) for _ in range(rows)] for _ in range(200)]
        used = np.mean([len(set().union(*layer)) for layer in layers])
        return 0.1 * max(1 - expert_share + expert_share * used / top_k, rows / 16)

    return seconds


def trained(free_rows=20, draft_cost=0.05, acceptance=0.7, fixed_length=None):
    planner, seconds, rng = Planner(fixed_length), machine(free_rows), random.Random(0)
    for _ in range(400):
        rows = rng.choice([1, 5, 128])
        planner.observe_verify(seconds(rows), rows)
        planner.observe_draft_step(draft_cost * seconds(rows), rows)
        planner.observe_verdict(1, rng.random() < acceptance)
    return planner


@pytest.mark.parametrize("name", MEASURED)
def test_costs_are_learned_through_noise(name):
    seconds, rng = measured(name), random.Random(0)
    cost = StepCost(5 * seconds(40), 40)
    for _ in range(600):
        rows = rng.choice([1, 5, 128])
        cost.observe(seconds(rows) * rng.uniform(0.85, 1.15), rows)
    for rows in (1, 4, 16, 64):
        assert cost.seconds(rows) == pytest.approx(seconds(rows), rel=0.15)


def test_a_first_guess_from_a_prefill_is_soon_corrected():
    seconds = measured("int8")
    cost = StepCost(seconds(128), 128)
    for rows in (128, 4, 3, 5):
        cost.observe(seconds(rows), rows)
    assert cost.seconds(4) == pytest.approx(seconds(4), rel=0.15)


@pytest.mark.parametrize(("experts", "top_k", "share"), [(32, 8, 0.7), (128, 8, 0.6), (8, 2, 0.9)])
def test_a_mixtures_rows_cost_the_experts_that_they_bring(experts, top_k, share):
    seconds, sparsity = mixture(experts, top_k, share), Sparsity(share, top_k / experts)
    cost = StepCost(seconds(1), 1, sparsity)  # all that plain decoding would ever show it
    for rows in (2, 3, 5, 8):
        assert cost.seconds(rows) == pytest.approx(seconds(rows), rel=0.05)


def test_a_mixture_is_drafted_for_only_where_that_pays():
    seconds = mixture(128, 8, 0.9)
    # Even at 70% acceptance and with free drafts, no length gains a tenth.
    assert all((1 - 0.7**rows) / 0.3 / seconds(rows) < 1.1 / seconds(1) for rows in range(2, 17))
    sparse, dense = Planner(), Planner()
    sparse.observe_verify(seconds(1), 1, Sparsity(0.9, 8 / 128))
    dense.observe_verify(seconds(1), 1)
    assert sparse.plan(1).length == 0 < dense.plan(1).length


def test_drafting_shrinks_to_none_under_load():
    plans = [trained().plan(streams) for streams in (1, 4, 16, 64)]
    assert plans[0].length > plans[1].length > plans[2].length >= plans[3].length == 0
    assert 0 < plans[0].min_confidence < plans[1].min_confidence


def test_a_machine_with_more_arithmetic_drafts_under_more_load():
    assert trained(free_rows=200).plan(32).length > trained(free_rows=4).plan(8).length == 0


@pytest.mark.parametrize("fault", [{"acceptance": 0.05}, {"draft_cost": 1.0}])
def test_a_useless_drafter_is_dropped_and_tried_again_later(fault):
    planner = trained(**fault)
    lengths = [planner.plan(1).length for _ in range(400)]
    assert lengths[:5] == [0] * 5
    assert lengths[-1] > 0


@pytest.mark.parametrize("fixed_length", [None, 2])
def test_batches_overlap_only_where_drafting_costs_more_than_a_second_pass(fixed_length):
    dear, cheap = (trained(10, cost, 0.9, fixed_length) for cost in (0.4, 0.01))
    assert dear.plan(4, may_overlap=True).overlapped
    assert not dear.plan(4, may_overlap=False).overlapped
    assert not dear.plan(1, may_overlap=True).overlapped
    assert not cheap.plan(4, may_overlap=True).overlapped


def test_the_likeliest_guesses_of_all_sequences_get_the_rows():
    sure = Draft([1, 2, 3], [0.9, 0.8, 0.3], [Leaf(0, 7, 0.05), Leaf(2, 8, 0.25)])
    unsure = Draft([4, 5], [0.5, 0.1], [Leaf(0, 9, 0.45)])
    plan = DraftPlan(8, 0.1, token_seconds=0.04)
    assert trained(free_rows=200).prune([sure, unsure], 2, plan) == [sure, unsure]
    assert trained(free_rows=5).prune([sure, unsure], 2, plan) == [
        Draft([1, 2], [0.9, 0.8], []),
        Draft([4], [0.5], [Leaf(0, 9, 0.45)]),
    ]
    assert trained(free_rows=1).prune([sure], 2, plan) == [Draft([], [], [])]


@pytest.mark.parametrize(
    ("other", "apart"),
    [
        (Processors("a", [0, 1, 2, 3], 4, 4), False),
        (Processors("a", [0, 1, 2, 3], 4, 1), True),
        (Processors("a", [3], 1, 1), False),
        (Processors("a", [4, 5], 2, 2), True),
        (Processors("b", [0, 1, 2, 3], 4, 4), True),
    ],
)
def test_which_workers_can_work_at_once(other, apart):
    processors = Processors("a", [0, 1, 2, 3], 4, 3)
    assert processors.is_apart_from(other) == other.is_apart_from(processors) == apart


def test_a_drafters_prefill_is_weighed_against_the_time_that_drafts_save():
    planner = trained()
    assert planner.plan(1).catch_up_ratio == math.inf
    assert planner.prefill_during(128) == 0
    planner.observe_draft_prefill(seconds=0.5, tokens=500, steps=0, rows=1)
    plan = planner.plan(1)
    saved = machine(20)(1) - plan.token_seconds
    assert plan.catch_up_ratio == pytest.approx(saved / 0.001, rel=0.05)
    assert 0.8 < planner.prefill_during(128) * 0.001 / machine(20)(128) < 1

    planner.observe_draft_prefill(seconds=50, tokens=500, steps=0, rows=1)  # a stall
    assert planner.plan(1).catch_up_ratio > 0.75 * plan.catch_up_ratio
    assert planner.plan(64).length == planner.prefill_during(128) == 0


def test_a_stall_in_the_first_prefill_is_forgotten():
    planner = trained()
    planner.observe_draft_prefill(seconds=50, tokens=500, steps=0, rows=1)
    assert planner.plan(1).catch_up_ratio < 1
    for _ in range(2000):
        planner.observe_skipped_prefill()
    assert planner.plan(1).catch_up_ratio > 10
