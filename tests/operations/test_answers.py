"""Real workers whose answers are spoiled on their way out."""

import math
from dataclasses import replace
from types import SimpleNamespace

import grpc
import pytest

from seedspec import RequestError
from seedspec.errors import StartupError
from seedspec.types import TopLogprob
from seedspec.workers.messages import Draft, Leaf, Refusal, RefusalReason, Verdict
from seedspec_engine.worker import Worker
from tests.support.services import Services, ask, bits, wait_until

REQUEST = ask(list(range(10, 50)), seed=4, max_tokens=12, echo=True, timeout=30)


def each(change):
    return lambda outcomes: [it if isinstance(it, Refusal) else change(it) for it in outcomes]


def refusing(reason, held=0):
    return each(lambda _: Refusal(reason, "no", held))


def with_logprobs(**changes):
    return each(lambda it: replace(it, logprobs=[replace(own, **changes) for own in it.logprobs]))


OF_EITHER = {
    "an unknown reason": refusing(SimpleNamespace(value=99)),
    "no reason": refusing(SimpleNamespace(value=0)),
    "too long a prefix": refusing(RefusalReason.PREFIX_HELD, 10**6),
    "an empty prefix": refusing(RefusalReason.PREFIX_HELD),
    "an unknown sequence, held": refusing(RefusalReason.UNKNOWN_SEQUENCE, 10**6),
    "a whole sequence unknown": refusing(RefusalReason.UNKNOWN_SEQUENCE),
    "too many answers": lambda outcomes: outcomes * 2,
}
OF_A_DRAFTER = {
    "no answers": lambda _: [],
    "no such tokens": each(lambda _: Draft([2**32 - 1] * 999, [1.0], [Leaf(77, 2**31)])),
    "no such chances": each(lambda it: replace(it, chances=[math.nan] * 99)),
}
OF_A_VERIFIER = {
    "no answers": lambda _: [],
    "no token": each(lambda _: Verdict([])),
    "no such token": each(lambda it: replace(it, tokens=[10**6])),
    "undrafted tokens": each(
        lambda it: replace(it, tokens=it.tokens * 9, logprobs=it.logprobs * 9)
    ),
    "no logprobs": each(lambda it: replace(it, logprobs=[])),
    "too few of the prompt's": each(lambda it: replace(it, prompt_logprobs=it.prompt_logprobs[1:])),
    "a NaN": with_logprobs(logprob=math.nan),
    "another token's logprob": with_logprobs(token_id=10**6),
    "no such top token": with_logprobs(top=(TopLogprob(10**6, -1.0),)),
    "half a hidden state": each(lambda it: replace(it, hidden_state=b"1")),
    "a sampling mask unasked": each(lambda it: replace(it, sampling_mask=[b"1234"])),
    "a grammar that is not there": refusing(RefusalReason.NOT_READY),
}


ALSO_IN_UNARY_CALLS = ["an unknown reason", "too long a prefix", "too many answers", "no answers"]


def cases(faults):
    streamed = [pytest.param(True, change, id=name) for name, change in faults.items()]
    unary = [pytest.param(False, faults[it], id=f"{it}, unary") for it in ALSO_IN_UNARY_CALLS]
    return pytest.mark.parametrize(("streams", "change"), streamed + unary)


@pytest.fixture(scope="module")
def started(target, draft):
    with Services() as services:
        spoiled, sound = services.verifier(target), services.verifier(target)
        yield SimpleNamespace(spoiled=spoiled, sound=sound, drafter=services.drafter(draft))


@pytest.fixture
def streams():
    return True


@pytest.fixture
def workers(started, services, streams):
    """Each test must leave no sequence on them, by the time that its gateway stops."""
    for worker in vars(started).values():
        worker.engine.info = replace(worker.engine.info, streams_rounds=streams)
    yield started
    wait_until(lambda: all(worker.is_empty for worker in vars(started).values()))


@pytest.fixture
def spoil(monkeypatch):
    def start(worker, change):
        """Returns a list that gets each batch that is spoiled."""
        spoiled, run = [], Worker.run

        def spoiling(self, work, entries):
            outcomes = run(self, work, entries)
            if self._engine is not worker.engine or not entries:
                return outcomes
            spoiled.append(entries)
            return change(outcomes)

        monkeypatch.setattr(Worker, "run", spoiling)
        return spoiled

    return start


@cases(OF_EITHER | OF_A_DRAFTER)
def test_a_drafters_nonsense_costs_only_speed(services, target, plain, workers, spoil, change):
    front = services.gateway(target, workers.sound, workers.drafter)
    wait_until(lambda: front.gateway._fleet.drafters[0].info)
    spoiled = spoil(workers.drafter, change)
    assert bits(REQUEST.send(front.client)) == bits(REQUEST.send(plain))
    assert spoiled


@cases(OF_EITHER | OF_A_VERIFIER)
def test_a_verifier_that_answers_nonsense_is_lost(services, target, plain, workers, spoil, change):
    front = services.gateway(target, [workers.spoiled, workers.sound])
    spoiled = spoil(workers.spoiled, change)
    assert bits(REQUEST.send(front.client)) == bits(REQUEST.send(plain))
    assert len(spoiled) == 1
    assert front.gateway.lanes[0].shunned_until


def test_with_no_other_verifier_the_request_is_told_why(services, target, workers, spoil):
    front = services.gateway(target, workers.spoiled)
    spoil(workers.spoiled, OF_A_VERIFIER["no such token"])
    with pytest.raises(RequestError, match="malformed answer: a token id is outside") as failure:
        REQUEST.send(front.client)
    assert failure.value.code is grpc.StatusCode.UNAVAILABLE


def test_a_workers_words_reach_a_client_as_one_line(services, target, workers, spoil):
    front = services.gateway(target, workers.spoiled)
    spoil(workers.spoiled, each(lambda _: Refusal(RefusalReason.FAILED, "a\n\x1b[2J" * 9999)))
    with pytest.raises(RequestError, match=r"failed: a \\x1b\[2Ja .{,300}$"):
        REQUEST.send(front.client)


@pytest.mark.parametrize("size", ["vocab_size", "context_length", "page_size", "num_pages"])
def test_a_handshake_with_a_size_of_0_is_refused(services, target, size):
    verifier = services.verifier(target)
    verifier.engine.info = replace(verifier.engine.info, **{size: 0})
    with pytest.raises(StartupError, match=f"its {size} is 0"):
        services.gateway(target, verifier)
