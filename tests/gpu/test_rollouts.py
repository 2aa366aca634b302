"""A draft model's steps in a graph give the picks of the interface's own loop."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from seedspec.workers.sampling import Sampling, Stream
from seedspec_engine.backends.cuda import backend as cuda_backend
from seedspec_engine.backends.interface import Backend, PickContext, Rollout, Segment, Slot
from tests.gpu.support import PENALIZED, TOKENS, assert_same_bits

RATED = PickContext(TOKENS, with_confidence=True)


def check(backend, rollouts):
    """Returns the picks, once both ways have given them and written the same keys and values."""
    results = []
    for roll_out in (type(backend).roll_out, Backend.roll_out):
        pages = [each.zero_() for each in backend.pool.pages[0]]
        results.append((roll_out(backend, rollouts), torch.stack(pages)))
    (picks, written), (expected, expected_written) = results
    assert repr(picks) == repr(expected)
    assert_same_bits(written, expected_written)
    return picks


def test_every_way_to_end_in_one_batch(backend, launches):
    doubtful = Rollout(Segment([7], 0, [2], 1, Sampling(2), RATED), 3)
    ending = Rollout(Segment([8], 0, [3], 1, Sampling(3), PickContext(stream=Stream.DRAFT)), 3)
    foreseen = Backend.roll_out(backend, [replace(doubtful, steps=2), replace(ending, steps=2)])
    # It repeats one token, whose penalty grows, across the end of a page and of its prompt.
    repeating = replace(PENALIZED, logit_bias=((9, 7.0),))
    across = Segment([9, 5], 13, [0, 1], 1, repeating, PickContext(TOKENS, 16), slot=Slot())
    masks = np.full((1, 16), 0x55555555, np.uint32)
    least = math.nextafter(foreseen[0][0].confidence * foreseen[0][1].confidence, 1)
    rollouts = [
        Rollout(Segment([5, 6], 0, [4], 0, Sampling(0))),
        Rollout(across, 4),
        replace(doubtful, min_confidence=least),
        replace(ending, end_tokens=(0, foreseen[1][1].token)),
        Rollout(Segment([5], 0, [5], 1, Sampling(4), PickContext(masks=masks))),
    ]
    assert [len(own) for own in check(backend, rollouts)] == [0, 4, 2, 2, 1]
    assert launches["_advance"]


def test_it_stops_queueing_one_step_after_the_last_row_ends(device, backend, monkeypatch):
    rollout = Rollout(Segment([7], 0, [0], 1, Sampling(2), RATED), 9, min_confidence=1.1)
    events, mark = [], device.mark

    def watched_mark():
        events.append("queued")
        wait = mark()
        return lambda: events.append("awaited") or wait()

    monkeypatch.setattr(device, "mark", watched_mark)
    assert len(check(backend, [rollout])[0]) == 1
    assert events == ["queued", "queued", "awaited"]


def test_more_rollouts_than_the_graph_has_rows_go_in_turns(backend, monkeypatch):
    monkeypatch.setattr(cuda_backend, "HEAD_ROWS", 1)
    greedy = Sampling(0, temperature=0)
    check(backend, [Rollout(Segment([5 + page], 0, [page], 1, greedy), 2) for page in (0, 1)])


def test_what_the_graph_cannot_hold_takes_the_loop(backend, launches):
    segment = Segment([5], 0, [0], 1, Sampling(0, temperature=0))
    (picks,) = backend.roll_out([Rollout(segment, 2, end_tokens=[10**6] * 5000)])
    assert len(picks) == 2
    assert not launches["_advance"]


@pytest.mark.parametrize("table", [[0], [0, 8]])
def test_a_rollout_with_no_page_to_go_on_in_is_refused(backend, table):
    with pytest.raises(ValueError, match=r"block table|page"):
        backend.roll_out([Rollout(Segment([5], 14, table, 1, Sampling(0)), 3)])
