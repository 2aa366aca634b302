"""Which workers a gateway uses, and for what."""

import threading
import time
from contextlib import closing, contextmanager

import pytest

from gateway.config import WorkerSettings
from gateway.fleet import discovery, membership
from seedspec import Completion, RequestError
from seedspec.errors import SeedspecError, StartupError
from seedspec.workers import stalls
from tests.support.http import Http
from tests.support.models import LONG
from tests.support.services import (
    HOST,
    Worker,
    ask,
    begin,
    bits,
    engine,
    health,
    together,
    wait_until,
)
from verify_service import server as verify_server

REPLY = ask([3], seed=4, max_tokens=600)


def test_a_name_is_resolved_again_as_it_changes(services, endless, monkeypatch):
    listed = ["127.0.0.2"]

    def look_up(host):
        if not listed:
            raise OSError("no such name")
        return listed

    monkeypatch.setattr(discovery, "look_up", look_up)
    monkeypatch.setattr(membership, "_RESOLVE_SECONDS", 0.02)
    old = services.verifier(endless, host="127.0.0.2", kv_cache_tokens=2 * LONG)
    new = services.verifier(endless, old.port, host="127.0.0.3", kv_cache_tokens=2 * LONG)
    front = services.gateway(endless, f"verifiers.test:{old.port}")
    listed.clear()
    expected = REPLY.send(front.client)  # while DNS is down

    with closing(front.client.stream([3], seed=4, logprobs=2)) as pieces:
        received = [next(pieces)]
        listed.append("127.0.0.3")
        wait_until(lambda: len(new.engine.cache) == 1)
        received += [next(pieces) for _ in range(599)]
    assert Completion.join(received).logprobs == expected.logprobs
    assert [lane.verifier.target.address for lane in front.gateway.lanes] == [new.address]
    wait_until(lambda: old.is_empty)


def test_one_worker_under_two_names_is_one_worker(services, target):
    verifier = services.verifier(target)
    assert (
        len(services.gateway(target, [verifier, f"localhost:{verifier.port}"]).gateway.lanes) == 1
    )


@pytest.mark.parametrize("address", ["host", ":1", "host:0", "host:65536", "http://host:1"])
def test_an_address_that_is_not_one_is_refused(services, target, address):
    with pytest.raises(StartupError, match="--verifier must be HOST:PORT"):
        services.gateway(target, address)


def test_a_replica_with_another_fingerprint_is_refused(services, target):
    replicas = [services.verifier(target), services.verifier(target, quantize="int8")]
    with pytest.raises(StartupError, match="differs from the one being served in quantization"):
        services.gateway(target, replicas)


def test_load_is_spread_with_other_gateways_in_mind(services, endless):
    verifiers = [services.verifier(endless, kv_cache_tokens=4 * LONG) for _ in range(2)]
    theirs, ours = services.gateway(endless, verifiers[0]), services.gateway(endless, verifiers)
    with (
        closing(theirs.client.stream([3], n=2)) as one,
        closing(ours.client.stream([3], n=4)) as other,
    ):
        next(one)
        wait_until(lambda: ours.gateway.lanes[0].load == 2)
        next(other)
        wait_until(lambda: [len(each.engine.cache) for each in verifiers] == [3, 3])


def test_a_verifier_that_returns_takes_its_share_of_the_queue(services, endless):
    first, second = (services.verifier(endless, kv_cache_tokens=2 * LONG) for _ in range(2))
    front = services.gateway(endless, [first, second], max_batch_size=1)
    second.stop()
    wait_until(lambda: not front.gateway.lanes[1].verifier.info)
    with closing(front.client.stream([3], n=2)) as pieces:
        next(pieces)
        returned = services.verifier(endless, second.port, kv_cache_tokens=2 * LONG)
        wait_until(lambda: len(returned.engine.cache) == 1)


@contextmanager
def hanging(worker):
    released, open_sequences = threading.Event(), worker.engine.cache.open
    worker.engine.cache.open = lambda updates: released.wait() and open_sequences(updates)
    try:
        yield
    finally:
        released.set()


@pytest.mark.parametrize("role", ["verifier", "drafter"])
def test_health_and_readiness_fail_while_an_engine_hangs(services, endless, monkeypatch, role):
    monkeypatch.setattr(stalls, "_MOST_SECONDS", 0.3)
    workers = {"verifier": services.verifier(endless), "drafter": services.drafter(endless)}
    front = services.gateway(endless, **workers, http=True, acceptance="ratio")

    def status():
        ready = Http(front.url).call("GET", "/ready")[0]
        return health(workers[role].address), health(front.address), ready

    expected, finish = REPLY.send(front.client), begin(front.client, REPLY)
    with hanging(workers[role]):
        wait_until(lambda: status() == ("NOT_SERVING", "NOT_SERVING", 503))
        assert front.gateway.why_not_ready == f"a round has stalled on every {role}"
    assert bits(finish()) == bits(expected)
    wait_until(lambda: status() == ("SERVING", "SERVING", 200))


def test_a_worker_ends_once_its_engine_has_hung_for_its_limit(services, endless):
    stuck = Worker(verify_server, engine(endless), 0, HOST, None, round_seconds=1)
    front = services.gateway(endless, [stuck, services.verifier(endless)])
    with hanging(stuck):
        assert len(REPLY.send(front.client).token_ids) == 600
        wait_until(lambda: stuck.has_ended)
    with pytest.raises(SeedspecError, match="the engine has hung: a round took over 1 seconds"):
        stuck.stop()


def test_a_verifier_whose_engine_hangs_is_left_until_it_moves(services, endless):
    """It still answers pings and handshakes, so only the round's deadline can tell."""
    stuck, sound = services.verifier(endless), services.verifier(endless)
    settings = {"workers": WorkerSettings(round_seconds=1)}
    front = services.gateway(endless, [stuck, sound], settings=settings)
    finish = begin(front.client, REPLY)
    with hanging(stuck):
        assert bits(finish()) == bits(REPLY.send(front.client))
        assert not front.gateway.lanes[0].verifier.info
    wait_until(lambda: front.gateway.lanes[0].verifier.info and stuck.is_empty)


def test_a_verifier_that_fails_a_batch_is_shunned_and_the_batch_goes_no_further(services, target):
    verifiers = [services.verifier(target) for _ in range(2)]
    front = services.gateway(target, verifiers)
    step = verifiers[0].engine.backend.step
    verifiers[0].engine.backend.step = lambda batch, **options: (
        1 / 0 if batch else step(batch, **options)
    )
    with pytest.raises(RequestError, match="ZeroDivisionError"):
        front.client.generate("Hello")
    assert verifiers[1].engine.cache.pages.num_kept == len(verifiers[1].engine.cache) == 0
    wait_until(lambda: front.gateway.lanes[0].verifier.info)
    assert front.gateway.lanes[0].shunned_until > front.gateway.lanes[1].shunned_until
    front.gateway.lanes[0].shunned_until += 60  # however slow this machine is
    assert len(together(front.client, [ask("Hello", max_tokens=3)] * 4)) == 4


@pytest.mark.parametrize("role", ["verifier", "drafter"])
def test_the_only_worker_finishes_its_streams_before_it_drains(services, endless, role):
    workers = {"verifier": services.verifier(endless), "drafter": services.drafter(endless)}
    front = services.gateway(endless, **workers, acceptance="ratio", wait=0)
    expected, finish = REPLY.send(front.client), begin(front.client, REPLY)
    workers[role].drain()
    assert bits(finish()) == bits(expected)
    wait_until(lambda: workers[role].has_ended and not front.gateway.ready)


def test_a_request_that_loses_every_verifier_it_meets_is_given_up(services, target):
    verifiers = [services.verifier(target) for _ in range(2)]
    for verifier in verifiers:
        step = verifier.engine.backend.step

        def poisoned(batch, step=step, **options):
            time.sleep(0.3 * any(99 in segment.tokens for segment in batch))
            return step(batch, **options)

        verifier.engine.backend.step = poisoned
    front = services.gateway(
        target, verifiers, settings={"workers": WorkerSettings(round_seconds=0.2)}
    )
    with pytest.raises(RequestError, match="a verifier was lost 5 times"):
        front.client.generate([99])
    assert front.client.generate([5], max_tokens=1).token_ids
