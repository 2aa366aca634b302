"""The ratio rule's weaker promise: a reply is what it is alone, with that drafter and length."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest

from draft_service.model_drafter import ModelDrafter
from gateway.rounds.planning import DraftPlan
from seedspec import Completion, RequestError
from seedspec.errors import StartupError
from seedspec.model.fingerprint import differing_parts
from tests.support.drawn import CONTEXT, draw_request, draw_worker
from tests.support.services import Services, ask, bits, draft_counts, together, wait_until

LONG = ask("Hello", seed=3, max_tokens=400)


@pytest.fixture(scope="module")
def alone(target, draft):
    with Services() as started:
        yield started.serve(target, draft, acceptance="ratio").client


def test_however_requests_are_served_they_get_their_lone_replies(target, draft, alone):
    rng, counts = random.Random(0), []
    requests = [draw_request(rng) for _ in range(14)]
    references = [[*map(bits, request.send(alone))] for request in requests]
    for trial in range(5):
        with Services() as services:
            front = services.gateway(
                target,
                services.verifier(target, **draw_worker(rng)),
                services.drafter(draft, **draw_worker(rng)),
                acceptance="ratio",
                prefill_chunk_tokens=rng.choice([1, 5, 128]),
            )
            front.follow(DraftPlan(4, overlapped=trial % 2 == 1))
            replies = together(front.client, requests)
        assert [[*map(bits, each)] for each in replies] == references
        counts.append(draft_counts([reply for each in replies for reply in each]))
    assert len(set(counts)) == 1  # even the drafts are the same
    assert all(counts[0])


@pytest.mark.parametrize("small", ["verifier", "drafter"])
def test_a_worker_with_room_for_one_makes_the_rest_wait(services, target, draft, small):
    def start(role, model):
        room = CONTEXT if role == small else 4096
        return getattr(services, role)(model, kv_cache_tokens=room, max_model_len=CONTEXT)

    verifier, drafter = start("verifier", target), start("drafter", draft)
    front = services.gateway(target, verifier, drafter, 20, acceptance="ratio")
    parameters = {"seed": 1, "max_tokens": CONTEXT - 20, "logprobs": 1}
    prompts = [[token] * 5 for token in range(10, 16)]
    crowded = front.client.generate_many(prompts, **parameters)
    assert front.num_preemptions > 0
    for prompt, reply in zip(prompts, crowded, strict=True):
        assert front.client.generate(prompt, **parameters).logprobs == reply.logprobs
    wait_until(lambda: verifier.is_empty and drafter.is_empty)


def test_max_tokens_only_cuts_a_reply_short(alone):
    whole = alone.generate("Hello", seed=1, max_tokens=30).token_ids
    for length in range(1, 30):
        assert alone.generate("Hello", seed=1, max_tokens=length).token_ids == whole[:length]


def test_greedy_replies_are_the_targets_own(alone, plain):
    request = ask("Hello", temperature=0, max_tokens=60)
    assert request.send(alone).logprobs == request.send(plain).logprobs


def test_the_drafter_and_the_length_are_in_the_fingerprint(services, target, draft, alone, plain):
    parts, reply = alone.model().fingerprint_parts, LONG.send(alone)
    rule = differing_parts(parts, plain.model().fingerprint_parts)
    assert rule == ["acceptance", "draft_length", "drafter"]
    for drafter, length, part in [(draft, 2, "draft_length"), (target, 4, "drafter")]:
        other = services.serve(target, drafter, num_draft_tokens=length, acceptance="ratio").client
        assert differing_parts(parts, other.model().fingerprint_parts) == [part]
        assert LONG.send(other).token_ids != reply.token_ids
    auto = services.serve(target, draft, num_draft_tokens=None, acceptance="ratio").client
    assert bits(LONG.send(auto)) == bits(reply)


def interrupted(client, drafter):
    """The long reply, whose drafter stops after its first tokens."""
    pieces = client.stream(LONG.prompt, **LONG.parameters)
    first = [next(pieces) for _ in range(3)]
    drafter.stop()
    return first, pieces


def test_a_lost_drafter_means_failover(services, target, draft, alone):
    drafters = [services.drafter(draft) for _ in range(2)]
    front = services.gateway(target, services.verifier(target), drafters, acceptance="ratio")
    first, rest = interrupted(front.client, drafters[0])
    assert bits(Completion.join([*first, *rest])) == bits(LONG.send(alone))
    assert all(drafter.engine.model_seconds for drafter in drafters)


def test_a_reply_waits_for_the_same_drafter_and_takes_no_other(
    services, target, draft, alone, caplog
):
    drafter = services.drafter(draft)
    front = services.gateway(target, services.verifier(target), drafter, acceptance="ratio")
    first, rest = interrupted(front.client, drafter)
    impostor = services.drafter(draft, drafter.port, quantize="int8")
    wait_until(lambda: "differs from the one being served in quantization" in caplog.text)
    assert not front.gateway.ready
    impostor.stop()
    services.drafter(draft, drafter.port)
    assert bits(Completion.join([*first, *rest])) == bits(LONG.send(alone))


def test_with_no_drafter_left_a_reply_ends_in_unavailable(services, target, draft):
    drafter = services.drafter(draft)
    front = services.gateway(
        target, services.verifier(target), drafter, wait=0.2, acceptance="ratio"
    )
    _, rest = interrupted(front.client, drafter)
    with pytest.raises(RequestError, match="the drafter is gone") as error:
        list(rest)
    assert error.value.code == grpc.StatusCode.UNAVAILABLE


def test_what_the_rule_cannot_serve_is_refused(services, target, draft):
    verifier = services.verifier(target)
    for drafter, length, cause in [
        (None, 4, "needs a drafter"),
        (services.drafter(draft), 0, "at least 1 token"),
        (services.drafter("suffix"), 4, "not 'suffix'"),
        (services.drafter(draft, max_model_len=100), 4, "its context is 100 tokens"),
    ]:
        with pytest.raises(StartupError, match=cause):
            services.gateway(target, verifier, drafter, length, acceptance="ratio")


def test_an_idle_gateway_notices_and_then_fails_its_whole_queue_at_once(services, target, draft):
    drafter = services.drafter(draft)
    verifier = services.verifier(target)
    front = services.gateway(
        target, verifier, drafter, wait=2, acceptance="ratio", max_batch_size=1
    )
    drafter.stop()
    wait_until(lambda: not front.gateway.ready)

    def num_tokens(_):
        pieces = []
        with pytest.raises(RequestError, match="the drafter is gone"):
            pieces.extend(front.client.stream("Hello"))
        return len(pieces)

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(num_tokens, range(4)))[:2] == [0, 0]  # they never got their turn


def test_pages_that_another_gateway_holds_at_the_drafter_cost_no_prefill(
    services, target, draft, alone
):
    drafter = services.drafter(draft, kv_cache_tokens=512)
    front = services.gateway(target, services.verifier(target), drafter, acceptance="ratio")
    cache, request = drafter.engine.cache, ask([7] * 100, seed=0, max_tokens=9)
    held, tries, reserve = cache.pages.allocate(30), [], cache.open

    def counting(updates):
        tries.extend(updates)
        if len(tries) == 3 and held:
            cache.pages.free([held.pop() for _ in range(30)])
        return reserve(updates)

    cache.open = counting
    assert bits(request.send(front.client)) == bits(request.send(alone))
    assert (held, front.num_preemptions) == ([], 0)


@pytest.mark.parametrize("acceptance", ["coupled", "ratio"])
def test_a_drafter_cannot_choose_the_rule(services, target, draft, plain, monkeypatch, acceptance):
    propose = ModelDrafter.propose

    def contrary(self, entries):
        return propose(self, [replace(it, with_proposals=not it.with_proposals) for it in entries])

    monkeypatch.setattr(ModelDrafter, "propose", contrary)
    client = services.serve(target, draft, acceptance=acceptance).client
    if acceptance == "coupled":
        assert bits(LONG.send(client)) == bits(LONG.send(plain))
    else:
        with pytest.raises(RequestError, match="for the other acceptance rule"):
            LONG.send(client)


@pytest.mark.parametrize("acceptance", ["coupled", "ratio"])
def test_a_drafter_that_fails_every_batch_is_not_waited_for(
    services, target, draft, plain, acceptance
):
    drafter = services.drafter(draft)
    drafter.engine.backend.roll_out = lambda _: 1 / 0
    client = services.gateway(
        target, services.verifier(target), drafter, acceptance=acceptance
    ).client
    if acceptance == "coupled":
        assert bits(LONG.send(client)) == bits(LONG.send(plain))
    else:
        with pytest.raises(RequestError, match=r"the drafter failed.*ZeroDivisionError"):
            LONG.send(client)
