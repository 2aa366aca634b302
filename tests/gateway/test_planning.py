"""The planner, fed the timings of imagined machines."""

import math
import random

import pytest

from gateway.planning import DraftPlan, Planner, StepCost
from seedspec.protocol import Draft, Leaf
from seedspec.seat import Seat


def machine(free_rows):
    return lambda rows: 0.1 * math.cbrt(1 + (rows / free_rows) ** 3)


def trained(free_rows=20, draft_cost=0.05, acceptance=0.7, fixed_length=None):
    planner, seconds, rng = Planner(fixed_length), machine(free_rows), random.Random(0)
    for _ in range(400):
        rows = rng.choice([1, 5, 128])
        planner.observe_verify(seconds(rows), rows)
        planner.observe_draft_step(draft_cost * seconds(rows), rows)
        planner.observe_verdict(1, rng.random() < acceptance)
    return planner


@pytest.mark.parametrize("free_rows", [3, 20, 200])
def test_costs_are_learned_through_noise(free_rows):
    seconds, rng = machine(free_rows), random.Random(0)
    cost = StepCost(5 * seconds(40), 40)
    for _ in range(600):
        rows = rng.choice([1, 5, 128, 400])
        cost.observe(seconds(rows) * rng.uniform(0.85, 1.15), rows)
    for rows in (1, 16, 64):
        assert cost.seconds(rows) == pytest.approx(seconds(rows), rel=0.15)


def test_a_first_guess_from_a_prefill_is_soon_corrected():
    seconds, cost = machine(4), StepCost(machine(4)(128), 128)
    for rows in (128, 4, 3, 5):
        cost.observe(seconds(rows), rows)
    assert cost.seconds(4) == pytest.approx(seconds(4), rel=0.15)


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
        (Seat("a", [0, 1, 2, 3], 4, 4), False),
        (Seat("a", [0, 1, 2, 3], 4, 1), True),
        (Seat("a", [3], 1, 1), False),
        (Seat("a", [4, 5], 2, 2), True),
        (Seat("b", [0, 1, 2, 3], 4, 4), True),
    ],
)
def test_which_workers_can_work_at_once(other, apart):
    seat = Seat("a", [0, 1, 2, 3], 4, 3)
    assert seat.is_apart_from(other) == other.is_apart_from(seat) == apart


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
