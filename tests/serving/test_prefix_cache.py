"""A warm prefix changes how much is computed, and no bit."""

import pytest

from tests.support.http import COMPLETIONS, Http
from tests.support.services import ask, bits, draft_counts, together, wait_until

PROMPT = [3 + (7 * index) % 300 for index in range(200)]


@pytest.fixture
def cached_tokens(services, target, draft, plain):
    """Sends a request to a server that starts cold, and checks its reply."""
    client = services.serve(target, draft).client

    def send(prompt, **parameters):
        request = ask(prompt, **{"seed": 1, "max_tokens": 30, **parameters})
        reply = request.send(client)
        assert bits(reply) == bits(request.send(plain))
        return reply.usage.cached_tokens

    return send


def test_cold_warm_and_partly_shared(cached_tokens):
    assert [cached_tokens(PROMPT), cached_tokens(PROMPT, seed=2)] == [0, 192]
    for shared, expected in [(15, 0), (16, 16), (17, 16), (199, 192)]:
        assert cached_tokens(PROMPT[:shared] + [shared] * (200 - shared)) == expected
    assert cached_tokens(PROMPT[:192]) == 176  # the last token must run, to give logits
    assert cached_tokens(PROMPT[16:]) == 0


def test_a_reply_is_a_prefix_of_the_next_turn(cached_tokens, plain):
    assert cached_tokens(PROMPT[:20], max_tokens=100) == 0
    reply = plain.generate(PROMPT[:20], seed=1, max_tokens=100)
    assert cached_tokens([*PROMPT[:20], *reply.token_ids, 9]) == 112


def test_salts_keep_caches_apart(cached_tokens):
    counts = [cached_tokens(PROMPT, cache_salt=salt) for salt in ("a", "b", None, "a", "")]
    assert counts == [0, 0, 0, 192, 192]


def test_prompt_logprobs_from_a_warm_cache(cached_tokens):
    counts = [cached_tokens(PROMPT, echo=True, max_tokens=count) for count in (0, 1)]
    assert counts == [0, 0]
    assert cached_tokens(PROMPT, echo=True, logprobs=None) == 192


def test_the_drafter_has_a_cache_too(services, target):
    drafter = services.drafter(target)
    client = services.gateway(target, services.verifier(target), drafter).client
    for _ in range(2):
        accepted, rejected = draft_counts([client.generate(PROMPT, seed=1, max_tokens=10)])
        assert accepted > rejected == 0
        wait_until(lambda: drafter.is_empty)
        assert drafter.engine.cache.pages.num_kept == 12


def test_choices_share_their_prompts_pages(services, target, plain):
    verifier = services.verifier(target)
    front = services.gateway(target, verifier, http=True)
    parameters = {"seed": 1, "n": 8, "max_tokens": 5, "logprobs": 1}
    replies = front.client.generate_many([PROMPT], **parameters)
    assert [reply.usage.cached_tokens for reply in replies] == [0] + [192] * 7
    assert list(map(bits, replies)) == list(map(bits, plain.generate_many([PROMPT], **parameters)))
    assert verifier.engine.cache.pages._untouched <= 12 + 8
    usage = Http(front.url).post(COMPLETIONS, prompt=PROMPT, n=2)["usage"]
    assert (usage["prompt_tokens"], usage["prompt_tokens_details"]) == (200, {"cached_tokens": 192})


def test_eviction_under_load_changes_nothing(services, target, draft, plain):
    verifier = services.verifier(target, kv_cache_tokens=320)
    client = services.gateway(target, verifier, services.drafter(draft, kv_cache_tokens=320)).client
    requests = [
        ask([*PROMPT[:16], seed % 5, *PROMPT[: 9 * seed]], seed=seed, max_tokens=60)
        for seed in range(15)
    ]
    references = [bits(request.send(plain)) for request in requests]
    for _ in range(2):
        replies = together(client, requests)
        assert list(map(bits, replies)) == references
    assert any(reply.usage.cached_tokens for reply in replies)
    wait_until(lambda: verifier.is_empty)
