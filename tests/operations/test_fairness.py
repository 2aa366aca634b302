"""Who runs when, counted in rounds. No order changes a reply."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from seedspec.workers.messages import Refusal, RefusalReason
from tests.support import models
from tests.support.drawn import Many
from tests.support.http import COMPLETIONS, Http
from tests.support.services import ask, bits, wait_until

CONTEXT = 8192
TINY = ask([7, 8, 9], seed=1, max_tokens=4)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    built = models.llama(max_position_embeddings=CONTEXT, num_hidden_layers=1, head_dim=8)
    return models.save(models.without_eos(built), tmp_path_factory.mktemp("long"))


class Rounds:
    """Lets a gateway run so many rounds, and notes when each sequence got its first token."""

    def __init__(self, front):
        (self._lane,) = front.gateway.lanes
        self.count, self.limit, self.sequences, self._begun = 0, 0, [], {}
        self._schedule, self._submit = self._lane.scheduler.schedule, self._lane.submit
        self._lane.scheduler.schedule, self._lane.submit = self._counted, self._noted

    def run(self, count):
        self.limit = self.count + count
        wait_until(lambda: self.count == self.limit)

    def wait_of_last(self):
        """Lets all run, and returns the rounds that the last to arrive took to its first token."""
        start, last, self.limit = self.count, self.sequences[-1], float("inf")
        self._begun[last] = None
        wait_until(lambda: self._begun[last], 120)
        return self._begun[last] - start

    def _noted(self, sequence):
        self._submit(sequence)
        self.sequences.append(sequence)

    def _counted(self):
        for sequence, count in self._begun.items():
            self._begun[sequence] = count or (sequence.num_generated and self.count)
        batch = self._schedule() if self.count < self.limit else []
        self.count += bool(batch)
        return batch


def prompt_of(length, index=0):
    return [10 + index, *[5] * (length - 1)]


@pytest.mark.parametrize(
    ("requests", "num_prompts", "n", "length", "max_tokens", "pool"),
    [
        pytest.param(1, 1, 1, 8000, 1, CONTEXT, id="one long prompt"),
        pytest.param(32, 1, 1, 2000, 1, 8 * CONTEXT, id="long prompts that fit"),
        pytest.param(32, 1, 1, 2000, 1, CONTEXT, id="long prompts that do not fit"),
        pytest.param(1, 16, 128, 20, 1000, 64 * CONTEXT, id="replies that take every place"),
        pytest.param(1, 16, 128, 2, 1000, 512, id="replies that take every page"),
        pytest.param(2, 8, 128, 2, 1000, 64 * CONTEXT, id="two such requests"),
        pytest.param(1, 1, 16, 2, 1000, 272, id="a few replies that take every page"),
    ],
)
def test_a_short_request_passes_large_ones(
    services, model, requests, num_prompts, n, length, max_tokens, pool
):
    verifier = services.verifier(model, kv_cache_tokens=pool)
    front = services.gateway(model, verifier, http=True, max_batch_size=64)
    expected, rounds = bits(TINY.send(front.client)), Rounds(front)
    for index in range(requests):
        prompts = [prompt_of(length, index * num_prompts + own) for own in range(num_prompts)]
        body = {"prompt": prompts, "n": n, "max_tokens": min(max_tokens, pool - length)}
        connection = Http(front.url).send("POST", COMPLETIONS, {**body, "stream": True})
        services.enter_context(closing(connection))
        wait_until(lambda count=index + 1: len(rounds.sequences) == count * num_prompts * n)
        rounds.run(20 // requests + 1)
    with ThreadPoolExecutor(1) as pool:
        tiny = pool.submit(TINY.send, front.client)
        wait_until(lambda: len(rounds.sequences) > requests * num_prompts * n)
        assert rounds.wait_of_last() <= 3
        assert bits(tiny.result()) == expected


def test_a_short_request_passes_another_gateways_large_one(services, model):
    verifier = services.verifier(model, kv_cache_tokens=1024)
    theirs, ours = (services.gateway(model, verifier, http=True) for _ in range(2))
    expected, rounds = bits(TINY.send(ours.client)), Rounds(theirs)
    for length in (520, 600):
        body = {"prompt": prompt_of(length, length % 7), "max_tokens": 400, "stream": True}
        services.enter_context(closing(Http(theirs.url).send("POST", COMPLETIONS, body)))
        wait_until(lambda length=length: any(len(it.tokens) == length for it in rounds.sequences))
        rounds.run(6)
    wait_until(lambda: ours.gateway.lanes[0].verifier.others.wanted_pages)
    assert bits(ask(TINY.prompt, **TINY.parameters, timeout=20).send(ours.client)) == expected


def test_priority_can_be_turned_off(services, model):
    front = services.serve(model, settings={"ignores_priority": True})
    rounds = Rounds(front)
    rounds.limit = float("inf")
    front.client.generate([7], max_tokens=1, priority=-9)
    assert [sequence.priority for sequence in rounds.sequences] == [0]


def keep_sending(client, request, stop):
    count = 0
    while not stop.is_set():
        request.send(client)
        count += 1
    return count


@pytest.mark.parametrize("gateways", [1, 2])
@pytest.mark.parametrize(
    "large",
    [
        Many(prompt_of(500), {"seed": 1, "max_tokens": 400}),
        Many(prompt_of(40), {"seed": 1, "max_tokens": 8, "n": 100}),
    ],
    ids=["a long reply", "many replies"],
)
def test_a_large_request_finishes_among_short_ones_that_never_let_up(
    services, model, gateways, large
):
    verifier = services.verifier(model, kv_cache_tokens=1024)
    fronts = [services.gateway(model, verifier) for _ in range(gateways)]
    expected, stop = [*map(bits, large.send(fronts[-1].client))], threading.Event()
    with ThreadPoolExecutor(12) as pool:
        short = [ask(prompt_of(50, 1 + it), seed=0, max_tokens=20 + it) for it in range(12)]
        senders = [pool.submit(keep_sending, fronts[0].client, it, stop) for it in short]
        try:
            wait_until(lambda: len(verifier.engine.cache) >= 10)
            parameters = {**large.parameters, "cache_salt": "cold", "timeout": 60}
            replies = Many(large.prompt, parameters).send(fronts[-1].client)
        finally:
            stop.set()
    assert [*map(bits, replies)] == expected
    assert all(sender.result() for sender in senders)


def test_many_replies_on_one_gateway_leave_room_for_another(services, model):
    verifier = services.verifier(model, kv_cache_tokens=CONTEXT)
    theirs, ours = (services.gateway(model, verifier) for _ in range(2))
    request = ask(prompt_of(2000), seed=1, max_tokens=2, timeout=60)
    with closing(theirs.client.stream(prompt_of(90, 1), n=128, max_tokens=8000)) as pieces:
        next(pieces)
        wait_until(lambda: verifier.engine.cache.pages.num_free < 100)
        reply = request.send(ours.client)
        assert len(theirs.gateway.lanes[0].scheduler) == 128
    assert bits(reply) == bits(request.send(ours.client))


@pytest.mark.parametrize("limit", [{"max_batch_size": 1}, {}], ids=["places", "pages"])
def test_a_lower_priority_number_goes_first_and_preempts(services, model, limit):
    verifier = services.verifier(model, kv_cache_tokens=4096 if limit else 64)
    front = services.gateway(model, verifier, http=True, **limit)
    body = {"prompt": prompt_of(40), "seed": 3, "max_tokens": 20, "return_token_ids": True}
    expected = Http(front.url).post(COMPLETIONS, **body)["choices"][0]["token_ids"]
    rounds, ended = Rounds(front), []

    def over_http(priority):
        return Http(front.url).post(COMPLETIONS, **body, priority=priority)["choices"][0][
            "token_ids"
        ]

    def over_grpc(priority):
        reply = front.client.generate(body["prompt"], seed=3, max_tokens=20, priority=priority)
        return list(reply.token_ids)

    release = front.gateway.lanes[0].verifier.release
    front.gateway.lanes[0].verifier.release = lambda name: (ended.append(name), release(name))
    with ThreadPoolExecutor(4) as pool:
        replies = []
        for send, priority in [(over_grpc, 2), (over_http, 5), (over_grpc, None), (over_http, -1)]:
            replies.append(pool.submit(send, priority))
            wait_until(lambda: len(rounds.sequences) == len(replies))
            rounds.run(3 * (len(replies) == 1))
        assert rounds.wait_of_last() <= 2
        assert [reply.result() for reply in replies] == [expected] * 4
    wait_until(lambda: len(ended) == 5)
    priorities = {sequence.id: sequence.priority for sequence in rounds.sequences}
    assert [priorities[name] for name in ended] == [2, -1, 0, 2, 5]


@pytest.mark.parametrize("refused", [0, 1])
def test_a_lack_of_room_costs_the_youngest_its_pages_and_no_other(services, model, refused):
    """The verifier refuses one of two sequences, just before each needs another page."""
    verifier = services.verifier(model, kv_cache_tokens=80, prefix_cache=False)
    front = services.gateway(model, verifier)
    requests = [ask(prompt_of(length), seed=0, max_tokens=15) for length in (45, 13)]
    expected, rounds = [bits(it.send(front.client)) for it in requests], Rounds(front)
    cache, preempted = verifier.engine.cache, []
    front.gateway.lanes[0].scheduler.on_preempt = preempted.append
    open_sequences = cache.open

    def crowded(updates):
        if [update.offset for update in updates] != [47, 15]:
            return open_sequences(updates)
        cache.open = open_sequences
        cache.pages.allocate(cache.pages.num_free)  # as another gateway would
        opened = open_sequences(updates)
        opened[refused] = Refusal(RefusalReason.NO_ROOM, "")
        return opened

    cache.open = crowded
    with ThreadPoolExecutor(2) as pool:
        replies = []
        for request in requests:
            replies.append(pool.submit(request.send, front.client))
            wait_until(lambda: len(rounds.sequences) == len(replies))
        rounds.wait_of_last()
        assert [bits(reply.result()) for reply in replies] == expected
    assert preempted == rounds.sequences[1:]
