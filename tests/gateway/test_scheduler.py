"""The scheduler, against a model of the verifier's page pool."""

from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from gateway.config import BatchLimits
from gateway.rounds.scheduler import Scheduler
from seedspec.workers.paging import Paging, pages_for

PAGE = 4


@dataclass(eq=False)
class Job:
    tokens: list
    final_length: int
    num_cached_tokens: int = 0
    parked: bool = False
    setup_size: int = 0
    leader: object = None
    num_recorded: int = 0


def shapes(batch):
    return [(work.num_tokens, work.samples) for work in batch]


def test_prefills_share_a_chunk_beside_the_decoding_rows():
    scheduler = Scheduler(BatchLimits(prefill_chunk_tokens=10), lambda _: None)
    scheduler.observe(Paging(PAGE), 100)
    for job in (Job([0] * 6, 9), Job([0] * 9, 9), Job([0] * 5, 9), Job([0] * 8, 9, 7)):
        scheduler.add(job)
    assert shapes(scheduler.schedule()) == [(6, True), (4, False), (1, True)]


def test_replays_share_that_chunk_too():
    scheduler = Scheduler(BatchLimits(prefill_chunk_tokens=10), lambda _: None)
    scheduler.observe(Paging(PAGE), 100)
    for prompt, cached, recorded in [(3, 0, 2), (8, 7, 90), (8, 7, 90)]:
        scheduler.add(Job([0] * prompt, 99, cached, num_recorded=recorded))
    batch = scheduler.schedule()
    assert [(work.num_tokens, work.num_recorded) for work in batch] == [(3, 2), (1, 5), (1, 0)]


def test_a_parked_sequence_leaves_the_chunk_to_others():
    scheduler = Scheduler(BatchLimits(prefill_chunk_tokens=10), lambda _: None)
    scheduler.observe(Paging(PAGE), 100)
    for job in (Job([0] * 20, 30, parked=True), Job([0] * 9, 30)):
        scheduler.add(job)
    assert shapes(scheduler.schedule()) == [(9, True)]


def test_a_choice_waits_until_the_last_page_that_it_can_share_is_written():
    for cached, expected in [(7, [(3, True)]), (8, [(2, True), (10, True)])]:
        scheduler = Scheduler(BatchLimits(), lambda _: None)
        scheduler.observe(Paging(PAGE), 100)
        leader = Job([0] * 10, 20, cached)
        for job in (leader, Job([0] * 10, 20, leader=leader)):
            scheduler.add(job)
        assert shapes(scheduler.schedule()) == expected


@given(
    sizes=st.lists(st.tuples(st.integers(1, 20), st.integers(1, 12)), min_size=1, max_size=12),
    num_pages=st.integers(8, 30),
    limits=st.builds(BatchLimits, st.integers(1, 6), st.integers(1, 9)),
)
def test_every_job_finishes_within_the_pool(sizes, num_pages, limits):
    jobs = [Job([0] * prompt, prompt + reply) for prompt, reply in sizes]
    scheduler = Scheduler(limits, lambda _: None)
    for job in jobs:
        scheduler.add(job)

    def free_pages():
        return num_pages - sum(pages_for(job.num_cached_tokens, PAGE) for job in jobs)

    while scheduler:
        scheduler.observe(Paging(PAGE), free_pages())
        oldest = next(job for job in jobs if len(job.tokens) < job.final_length)
        batch = scheduler.schedule()
        assert batch[0].sequence is oldest
        assert len(batch) <= limits.max_batch_size
        assert sum(w.num_tokens for w in batch if w.num_tokens > 1) <= limits.prefill_chunk_tokens
        for work in batch:
            work.sequence.num_cached_tokens += work.num_tokens
            work.sequence.tokens += [0] * work.samples
        assert free_pages() >= 0
        scheduler.remove_if(lambda job: len(job.tokens) == job.final_length)
    assert free_pages() == num_pages


def test_a_draft_that_is_needed_counts_against_the_pool():
    for lookahead, admitted in [(0, 3), (2 * PAGE, 1)]:
        scheduler = Scheduler(BatchLimits(), lambda _: None, lambda _, rows=lookahead: rows)
        scheduler.observe(Paging(PAGE), 5)
        for _ in range(4):
            scheduler.add(Job([0] * PAGE, 99))
        assert len(scheduler.schedule()) == admitted


def test_after_shedding_fewer_run_until_one_ends():
    scheduler, jobs = Scheduler(BatchLimits(), lambda _: None), [Job([0], 9) for _ in range(5)]
    scheduler.observe(Paging(PAGE), 100)
    for job in jobs:
        scheduler.add(job)
    scheduler.schedule()
    for _ in range(3):
        scheduler.shed()
    assert [work.sequence for work in scheduler.schedule()] == jobs[:2]
    scheduler.remove_if(lambda job: job is jobs[0])
    assert [work.sequence for work in scheduler.schedule()] == jobs[1:4]
    scheduler.remove_if(lambda job: job is jobs[4])  # with none left waiting, the cap is gone
    for _ in range(4):
        scheduler.add(Job([0], 9))
    assert len(scheduler.schedule()) == 7


def test_the_chunk_suits_the_verifiers_device_unless_it_is_given():
    for given_size, on_gpu, size in [(None, False, 128), (None, True, 2048), (10, True, 10)]:
        scheduler = Scheduler(BatchLimits(prefill_chunk_tokens=given_size), lambda _: None)
        scheduler.observe(Paging(PAGE), 10_000, on_gpu)
        scheduler.add(Job([0] * 5000, 9000))
        assert shapes(scheduler.schedule()) == [(size, False)]
