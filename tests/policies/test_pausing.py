import grpc
import pytest

from gateway.config import RequestLimits
from seedspec import RequestError
from tests.policies.support import ASK, Underway, answer, gateway
from tests.support.cluster import metric
from tests.support.services import wait_until


@pytest.fixture
def verifier(updatable, shelf):
    return updatable.verifier(shelf.base(0))


@pytest.fixture
def front(updatable, shelf, verifier):
    return gateway(updatable, shelf, verifier)


def test_a_kept_reply_goes_on_under_its_own_policy_and_a_new_one_gets_the_next(
    front, verifier, shelf, pool
):
    kept = Underway(front)
    front.client.pause("keep", clear_cache=True)
    kept.let_go()
    length = kept.sequence.num_generated
    new = pool.submit(answer, front.client)
    wait_until(lambda: verifier.is_empty and len(front.gateway._hold_of) == 2)
    front.client.update_weights(shelf.base(1))
    assert front.client.is_paused()
    assert metric(front.url, "seedspec_paused") == 1
    assert (kept.sequence.num_generated, new.done()) == (length, False)

    front.client.resume()
    assert not front.client.is_paused()
    assert kept.finish() == shelf.fresh(shelf.base(0))
    assert new.result() == shelf.fresh(shelf.base(1))


def test_kept_replies_finish_if_an_update_needs_their_bases_room(front, shelf):
    oldest = Underway(front)
    front.client.update_weights(shelf.base(1))
    older = Underway(front)
    front.client.pause("keep")
    oldest.let_go()
    older.let_go()
    front.client.update_weights(shelf.base(2))
    assert oldest.finish() == shelf.fresh(shelf.base(0))
    assert not older.sequence.ended
    front.client.resume()
    assert older.finish() == shelf.fresh(shelf.base(1))


def test_a_queue_that_a_pause_has_filled_holds_up_no_update(updatable, shelf, verifier, pool):
    front = gateway(updatable, shelf, verifier, settings={"requests": RequestLimits(max_queue=2)})
    front.client.pause()
    waiting = [pool.submit(answer, front.client) for _ in range(2)]
    wait_until(lambda: front.gateway.admission._replies == 2)
    with pytest.raises(RequestError, match="the queue is full"):
        answer(front.client)
    front.client.update_weights(shelf.base(1))
    front.client.resume()
    assert {each.result() for each in waiting} == {shelf.fresh(shelf.base(1))}


def test_a_pause_may_wait_for_replies(front, shelf, pool):
    reply = Underway(front)
    pausing = pool.submit(front.client.pause, "wait")
    wait_until(front.client.is_paused)
    assert not pausing.done()
    assert reply.finish() == shelf.fresh(shelf.base(0))
    pausing.result()


def test_a_pause_may_abort_replies(front):
    reply = Underway(front)
    front.client.pause("abort")
    with pytest.raises(RequestError, match="aborted by a pause") as raised:
        reply.finish()
    assert raised.value.code is grpc.StatusCode.ABORTED


def test_a_pause_needs_no_verifier_though_it_would_clear_its_cache(front, verifier, pool):
    verifier.stop()
    pool.submit(front.client.pause, "keep", clear_cache=True).result(5)
    assert front.client.is_paused()


def test_a_gateway_that_drains_lets_kept_replies_finish(front, shelf):
    reply = Underway(front)
    front.client.pause("keep")
    front.drain()
    assert reply.finish() == shelf.fresh(shelf.base(0))


def test_a_reset_empties_the_prefix_cache_and_harms_no_reply(front, shelf):
    ASK.send(front.client)
    reply = Underway(front)
    front.client.reset_prefix_cache()
    assert ASK.send(front.client).usage.cached_tokens == 0
    assert reply.finish() == shelf.fresh(shelf.base(0))
