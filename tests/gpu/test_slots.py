"""What the CUDA backend keeps on the device for a sequence. A step with no slot is the oracle."""

from dataclasses import replace

import pytest
import torch

from seedspec.workers.sampling import Sampling
from seedspec_engine.backends.cuda.counts import Counts, Past, Tally
from seedspec_engine.backends.cuda.leases import Lease, Lender
from seedspec_engine.backends.interface import PickContext, Segment, Slot
from tests.gpu.support import PENALIZED, TOKENS
from tests.support import speculating
from tests.support.speculators import Speculator


class Watched:
    """A sequence that counts the items that are read from it."""

    def __init__(self, items):
        self.items, self.num_read = items, 0

    def __len__(self):
        return len(self.items)

    def __getitem__(self, at):
        self.num_read += len(self.items[at]) if isinstance(at, slice) else 1
        return self.items[at]


def test_a_slot_follows_growth_rollback_and_replaced_pages(backend):
    slot, tokens = Slot(), [token % 7 for token in TOKENS[:19]]

    def step(start, table, num_unchanged):
        slot.num_unchanged, context = num_unchanged, PickContext(tokens, 5)
        segment = Segment(tokens[start:], start, table, 2, PENALIZED, context, slot=slot)
        kept = backend.step([segment])
        segment = replace(segment, tokens=tokens[-2:], start=len(tokens) - 2, slot=None)
        assert repr(kept) == repr(backend.step([segment]))

    step(0, [0, 1], 0)
    tokens[17:] = [9, 8, 9]
    step(17, [0, 1], 17)
    tokens[2:] = [token % 5 for token in TOKENS[:16]]  # into the prompt, and in other pages
    backend.step([Segment(tokens[:16], 0, [2], 0, PENALIZED)])
    step(16, [2, 3], 2)


def test_a_step_reads_only_what_is_new(backend):
    def num_read(context_length):
        slot, history, table = Slot(), Watched(TOKENS), Watched([0] * 25)
        for start in (context_length, context_length + 1):
            history.num_read = table.num_read = 0
            slot.num_unchanged, context = start, PickContext(history, 3)
            backend.step([Segment([5], start, table, 1, PENALIZED, context, slot=slot)])
        return history.num_read, table.num_read

    assert num_read(20) == num_read(100) == (0, 2)


def test_a_step_that_is_refused_leaves_its_slots_sound(backend):
    context = PickContext(TOKENS, 3)
    good = Segment([5], 16, [1, 2], 1, PENALIZED, context, slot=Slot(16))
    backend.step([Segment(TOKENS[:4], 12, [1], 0, PENALIZED)])
    for bad in ({"block_table": [8, 3]}, {"context": PickContext([10**6] * 16)}):
        with pytest.raises(ValueError, match=r"page|range"):
            backend.step([good, replace(good, **{"block_table": [1, 3], "slot": None, **bad})])
    assert repr(backend.step([good])) == repr(backend.step([replace(good, slot=None)]))


def test_counts_are_right_for_more_sequences_than_rows(device):
    counts, generator = Counts(2, 10, device), torch.Generator().manual_seed(0)
    sequences = [(Tally(), []) for _ in range(3)]
    for _ in range(200):
        which, dropped, added = torch.randint(3, (3,), generator=generator).tolist()
        tally, tokens = sequences[which]
        tally.num_valid = min(tally.num_valid, kept := max(len(tokens) - dropped, 0))
        tokens[kept:] = torch.randint(10, (added + 1,), generator=generator).tolist()
        counts.update([Past(tally, PickContext(tokens, 4), len(tokens) - 1, tokens[-1:])])
        assert counts.replied[tally.row].tolist() == [tokens[4:].count(it) for it in range(10)]
        assert counts.prompted[tally.row].tolist() == [it in tokens[:4] for it in range(10)]


def test_a_dropped_lease_frees_its_row_and_otherwise_the_oldest_gives_way():
    lender, leases = Lender(2), [Lease() for _ in range(4)]
    for index in (0, 1, 0):
        lender.renew(leases[index])
    del leases[0]
    lender.renew(leases[1])
    assert [lease.row for lease in leases] == [1, 0, -1]
    leases[0].num_valid = 5
    lender.renew(leases[2])
    assert [(lease.row, lease.num_valid) for lease in leases] == [(-1, 0), (0, 0), (1, 0)]
    del leases[0]  # it has no row to free
    lender.renew(newest := Lease())
    assert [lease.row for lease in (*leases, newest)] == [-1, 1, 0]


def test_a_speculators_anchor_keeps_its_counts(platform, tmp_path):
    backend = speculating.load(platform, Speculator().save(tmp_path))
    (anchor,), history = speculating.some_anchors(1), Watched([*range(250)])
    sampling = Sampling(0, logprobs=0, sampled_logprobs=True, frequency_penalty=1.0)
    anchor = replace(anchor, sampling=sampling, context=PickContext(history, 1), slot=Slot())
    backend.speculate([replace(anchor, position=200)], 1)
    history.items[100:], history.num_read, anchor.slot.num_unchanged = [7, 7], 0, 100
    kept = backend.speculate([anchor := replace(anchor, position=102)], 1)
    assert history.num_read == 2
    assert repr(kept) == repr(backend.speculate([replace(anchor, slot=None)], 1))
