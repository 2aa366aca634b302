"""The planner, fed the timings of imagined machines."""

import math
import random

import pytest

from gateway.planning import Planner, StepCost


def machine(free_rows):
    return lambda rows: 0.1 * math.hypot(1, rows / free_rows)


def trained(free_rows=20, draft_cost=0.05, acceptance=0.7):
    planner, seconds, rng = Planner(), machine(free_rows), random.Random(0)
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
