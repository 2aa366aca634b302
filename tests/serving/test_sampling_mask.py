"""The tokens that each token of a reply was drawn from."""

import json
from array import array
from dataclasses import replace
from types import SimpleNamespace

import grpc
import pytest

from gateway.config import RequestLimits
from gateway.fleet.answers import problem_with_verdict
from gateway.rounds import mask_budget
from seedspec import Completion, InvalidRequestError, RequestError
from seedspec.workers.messages import SequenceSetup, SequenceUpdate, Verdict, VerifyEntry
from seedspec.workers.sampling import Sampling
from tests.support.http import CHAT, COMPLETIONS, Http
from tests.support.services import Services, ask, bits, crowd, draft_counts, wait_until
from tests.support.tokenizers import VOCAB_SIZE

PROMPT = list(range(10, 30))
MASKED = {"seed": 3, "max_tokens": 30, "return_sampling_mask": True}
SAMPLED = {"logprobs": 128, "logprobs_mode": "sampled"}


@pytest.fixture(scope="module")
def workers(target, draft):
    with Services() as services:
        yield services.verifier(target), services.drafter(draft)


@pytest.fixture
def rounds(monkeypatch):
    """A list that gets the number of ids in each round's masks."""

    def watch(front):
        link, sizes = front.gateway.lanes[0].verifier, []
        verify = link.verify

        async def counting(*arguments):
            outcomes = await verify(*arguments)
            masks = [mask for it in outcomes for mask in getattr(it, "sampling_mask", ())]
            sizes.append(sum(map(len, masks)) // 4)
            return outcomes

        monkeypatch.setattr(link, "verify", counting)
        return sizes

    return watch


@pytest.mark.parametrize(
    "filters",
    [
        {"top_k": 7},
        {"top_k": 100, "top_p": 0.6, "temperature": 0.5},
        {"top_k": 100, "min_p": 0.3},
        {"temperature": 0},
        {"allowed_token_ids": [90, 40, 41]},
        {"regex": "[a-d]{40}"},
    ],
)
def test_it_is_the_tokens_with_a_chance_and_changes_nothing_else(speculative, plain, filters):
    asked = MASKED | SAMPLED | filters | {"return_receipt": True}
    reply = speculative.generate(PROMPT, **asked)
    possible = [sorted(top.token_id for top in it.top) for it in reply.logprobs]
    assert list(map(list, reply.sampling_mask)) == possible
    assert 0 < max(map(len, possible)) < 128
    unmasked = plain.generate(PROMPT, **asked | {"return_sampling_mask": False})
    assert bits(replace(reply, sampling_mask=())) == bits(unmasked)
    assert bits(Completion.join(speculative.stream(PROMPT, **asked))) == bits(reply)


def test_without_a_filter_it_is_the_vocabulary(speculative):
    reply = speculative.generate(PROMPT, **MASKED)
    assert reply.sampling_mask == (tuple(range(VOCAB_SIZE)),) * 30


def test_a_stop_within_an_accepted_draft_cuts_it(services, target, workers):
    client = services.gateway(target, workers[0], services.drafter(target)).client
    asked = MASKED | {"top_k": 50}
    whole = client.generate(PROMPT, **asked, return_origins=True)
    end = next(
        index
        for index, token in enumerate(whole.token_ids)
        if whole.origins[index].origin == "draft" and token not in whole.token_ids[:index]
    )
    cut = client.generate(PROMPT, **asked, stop_token_ids=[whole.token_ids[end]])
    assert cut.sampling_mask == whole.sampling_mask[: end + 1]


def test_over_http(front):
    http, asked = Http(front.url), MASKED | {"top_k": 5}
    expected = list(map(list, front.client.generate(PROMPT, **asked).sampling_mask))
    assert http.post(COMPLETIONS, prompt=PROMPT, **asked)["choices"][0]["sampling_mask"] == expected
    chunks = http.stream(COMPLETIONS, prompt=PROMPT, **asked)
    assert [mask for it in chunks for mask in it["choices"][0]["sampling_mask"]] == expected
    chat = {"messages": [{"role": "user", "content": "a"}], **asked}
    assert len(http.post(CHAT, **chat)["choices"][0]["sampling_mask"]) == 30
    status, refusal = http.call("POST", "/v1/messages", chat)
    assert (status, "return_sampling_mask" in json.dumps(refusal)) == (400, True)


def test_in_unary_rounds(services, target, plain):
    verifier = services.verifier(target)
    verifier.engine.info = replace(verifier.engine.info, streams_rounds=False)
    request = ask(PROMPT, **MASKED, top_k=5)
    reply = request.send(services.gateway(target, verifier).client)
    assert (bits(reply), len(reply.sampling_mask)) == (bits(request.send(plain)), 30)


@pytest.mark.parametrize("acceptance", ["coupled", "ratio"])
def test_a_round_carries_only_so_many_and_all_get_their_turn(
    services, target, workers, monkeypatch, rounds, acceptance
):
    front = services.gateway(target, *workers, acceptance=acceptance)
    asks = [ask(PROMPT, **MASKED | {"seed": seed}) for seed in range(4)]
    asks += [ask(PROMPT, **MASKED, top_k=3), ask(PROMPT, seed=1, max_tokens=30)]
    sizes = rounds(front)
    expected = list(map(bits, crowd(front, asks)))
    most = (3 if acceptance == "coupled" else 5) * VOCAB_SIZE  # a draft of 4 needs 5
    assert max(sizes) > most
    sizes.clear()
    monkeypatch.setattr(mask_budget, "MOST_MASK_IDS", most)
    replies = crowd(front, asks)
    assert list(map(bits, replies)) == expected
    assert max(sizes) <= most
    assert draft_counts(replies[:4])[0] > 0


def test_long_replies_with_masks_keep_no_later_one_waiting(services, endless, monkeypatch):
    front = services.serve(endless)
    monkeypatch.setattr(mask_budget, "MOST_MASK_IDS", front.client.model().vocab_size)
    first = front.client.stream([3], return_sampling_mask=True)
    next(first)
    assert len(front.client.generate([3], **MASKED).sampling_mask) == 30
    assert any(front.gateway._router)  # the first is still running
    first.close()


def test_a_ratio_draft_whose_masks_could_never_fit_is_refused(
    services, target, workers, monkeypatch
):
    client = services.gateway(target, *workers, acceptance="ratio").client
    monkeypatch.setattr(mask_budget, "MOST_MASK_IDS", 2 * VOCAB_SIZE)
    with pytest.raises(InvalidRequestError, match="return_sampling_mask: needs top_k"):
        client.generate(PROMPT, **MASKED)
    assert len(client.generate(PROMPT, **MASKED, top_k=9).sampling_mask) == 30


def test_masks_count_towards_what_a_request_may_hold(services, target, workers, rounds):
    limits = RequestLimits(max_reply_bytes=4 * VOCAB_SIZE * 20)
    front = services.gateway(target, workers[0], settings={"requests": limits})
    sizes, refusal = rounds(front), "max_tokens: .* top_k, which bounds each sampling mask"
    with pytest.raises(InvalidRequestError, match=refusal):
        front.client.generate(PROMPT, **MASKED, ignore_eos=True)
    assert not any(sizes)
    with pytest.raises(InvalidRequestError, match=refusal):  # only the work can tell
        front.client.generate(PROMPT, **MASKED, top_p=0.999, temperature=100)
    assert any(sizes)
    assert len(front.client.generate(PROMPT, **MASKED, top_p=0.01).sampling_mask) == 30
    assert len(Completion.join(front.client.stream(PROMPT, **MASKED)).sampling_mask) == 30
    wait_until(lambda: front.gateway.admission.output.held == 0)


def test_a_verifier_that_predates_it_is_named_and_serves_on(services, target, workers):
    front = services.gateway(target, workers[0])
    link = front.gateway.lanes[0].verifier
    link.info = replace(link.info, policies=None)
    with pytest.raises(RequestError, match="lacks return_sampling_mask: upgrade it") as refusal:
        front.client.generate(PROMPT, **MASKED)
    assert refusal.value.code is grpc.StatusCode.FAILED_PRECONDITION
    assert front.client.generate(PROMPT, max_tokens=2).usage.completion_tokens == 2
    assert link.num_connections == 1


@pytest.mark.parametrize(
    ("masks", "is_sound"),
    [
        ([[4, 5, 9]], True),
        ([], False),
        ([[5], [5]], False),
        ([[]], False),
        ([[4, 6]], False),
        ([[5, 4]], False),
        ([[5, 5]], False),
        ([[5, 10]], False),
        ([[2, 3, 4, 5]], False),
        ([b"\5\0\0\0\0"], False),
    ],
)
def test_a_verifiers_masks_are_checked(masks, is_sound):
    setup = SequenceSetup(1, Sampling(0, top_k=3, with_support=True))
    entry = VerifyEntry(SequenceUpdate("a", 0, 0, [1], setup))
    packed = [it if isinstance(it, bytes) else array("I", it).tobytes() for it in masks]
    info = SimpleNamespace(vocab_size=10, applies_token_rules=True)
    problem = problem_with_verdict(Verdict([5], sampling_mask=packed), entry, setup, info)
    assert (problem is None) == is_sound
