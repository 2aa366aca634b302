"""A wrong drafter is only slow, so these look at what is drafted."""

import time
from contextlib import closing
from unittest import mock

import pytest

from draft_service.model_drafter import ModelDrafter
from draft_service.suffix_index import SuffixIndex
from gateway.rounds.planning import DraftPlan
from seedspec.workers.messages import ProposeEntry
from seedspec.workers.sampling import Sampling
from tests.support import models
from tests.support.services import ask, bits, crowd, draft_counts, engine, wait_until
from tests.support.tokenizers import letters
from tests.support.updates import PROMPT, update


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("abcXYZ-bcUVW-abc", "XYZ-b"),  # the longest match
        ("abX-abY-ab", "Y-abY"),  # of equals the latest, and on round the loop
        ("aaa", "aaaaa"),
        ("abcb", ""),
        ("a", ""),
    ],
)
def test_what_a_suffix_drafts(text, expected):
    index = SuffixIndex()
    for token in letters(text):
        index.extend([token])
    assert list(index.draft(2, 5, 0.0).tokens) == letters(expected)


def test_suffix_lookup_alone_copies_from_the_prompt(services, tmp_path):
    prompt = letters("Quick brown fox; ")
    model = models.scripted(tmp_path, [*prompt[1:], *letters("Quick brown cat")])
    verifier, drafter = services.verifier(model), services.drafter("suffix")
    request = ask(prompt, seed=0)
    reply = request.send(services.gateway(model, verifier, drafter, 16).client)
    assert bits(reply) == bits(request.send(services.gateway(model, verifier).client))
    assert draft_counts([reply]) == (len("ick brown "), 6)
    wait_until(lambda: drafter.is_empty)


A, B, C = letters("abc")


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_draft_ends_when_its_confidence_runs_out(tmp_path, backend):
    logits = models.bigram_logits({A: {A: 0.8, B: 0.2}, B: {B: 1.0}})
    drafter = ModelDrafter(engine(models.bigram(tmp_path, logits), backend=backend))

    def length(start, min_confidence, **sampling):
        sent = update([start], sampling=Sampling(**{"seed": 0, "temperature": 0, **sampling}))
        return len(drafter.propose([ProposeEntry(sent, 10, min_confidence)])[0].tokens)

    assert [length(A, least) for least in (0.9, 0.7, 0.5, 0.3, 0)] == [1, 2, 4, 6, 10]
    assert length(B, 0.9) == 10
    # With noise, it is how far ahead the winner came out.
    assert len({length(A, 0.8, seed=seed, temperature=1) for seed in range(30)}) > 2


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_draft_comes_with_its_chances_and_runners_up(tmp_path, backend):
    logits = models.bigram_logits({A: {A: 0.6, B: 0.3, C: 0.1}})
    drafter = ModelDrafter(engine(models.bigram(tmp_path, logits), backend=backend))

    def draft(**sampling):
        sent = update([*PROMPT[1:], A], sampling=Sampling(**{"seed": 0, **sampling}))
        return drafter.propose([ProposeEntry(sent, 2, 0.01)])[0]

    greedy = draft(temperature=0)
    assert greedy.chances == pytest.approx([0.6, 0.36], abs=0.01)
    assert [(leaf.index, leaf.token) for leaf in greedy.leaves] == [(0, B), (1, B)]
    assert [leaf.chance for leaf in greedy.leaves] == pytest.approx([0.3, 0.18], abs=0.01)
    assert draft(top_k=1).leaves == []
    for seed in range(10):  # the runner-up is what the same noise picks without the winner
        noisy = draft(seed=seed)
        without = draft(seed=seed, logit_bias=((noisy.tokens[0], -100),))
        assert noisy.leaves[0].token == without.tokens[0]


def test_a_leaf_is_accepted_where_the_drafters_first_guess_is_wrong(services, tmp_path):
    target = models.bigram(tmp_path / "target", models.bigram_logits({A: {A: 1.0}}))
    rows = {A: {B: 0.6, A: 0.4}, B: {B: 1.0}}
    draft = models.bigram(tmp_path / "draft", models.bigram_logits(rows))
    front = services.serve(target, draft, num_draft_tokens=None)
    front.follow(DraftPlan(3, 0.1))
    reply = front.client.generate([A], temperature=0, max_tokens=7)
    assert (reply.token_ids, reply.usage.accepted_draft_tokens) == ((A,) * 7, 3)


def test_guesses_that_get_no_row_still_tell_the_planner_how_the_drafter_fares(services, tmp_path):
    target = models.bigram(tmp_path / "target", models.bigram_logits({A: {A: 1.0}}))
    draft = models.bigram(tmp_path / "draft", models.bigram_logits({A: {B: 1.0}}))
    front = services.serve(target, draft, num_draft_tokens=None)
    front.follow(DraftPlan(1, 0.1, token_seconds=0))
    heard = []
    front.gateway.lanes[0].drafting.planner.observe_verdict = lambda *counts: heard.append(counts)
    reply = front.client.generate([A], temperature=0, max_tokens=6)
    assert draft_counts([reply]) == (0, 0)
    assert heard == [(1, 0)] * 4


def test_a_drafter_stays_in_step_while_batches_overlap(services, target):
    """The target drafts for itself, so a draft is rejected only if it is for the wrong place."""
    front = services.serve(target, target, num_draft_tokens=None)
    requests = [ask([A + seed], seed=seed, max_tokens=100, ignore_eos=True) for seed in range(5)]
    alone = [bits(request.send(front.client)) for request in requests]
    front.follow(DraftPlan(3, overlapped=True))
    replies = crowd(front, requests)
    assert list(map(bits, replies)) == alone
    # No round goes without its draft: after the first token, 24 have three, and the last has two.
    assert draft_counts(replies) == (5 * (24 * 3 + 2), 0)
    assert front.num_overlapped_rounds > 20


def test_a_long_match_goes_ahead_of_the_model(services, tmp_path):
    """This draft model never agrees with the target."""
    prompt = letters("Quick brown fox jumps over; ")
    target = models.scripted(tmp_path / "target", [*prompt[1:], *prompt])
    front = services.serve(
        target, models.scripted(tmp_path / "draft", [C + 1] * 100), num_draft_tokens=None
    )
    front.follow(DraftPlan(8, 0.01))
    reply = front.client.generate(prompt, seed=0)
    assert reply.token_ids[:-1] == tuple(prompt)
    assert reply.usage.accepted_draft_tokens == len(prompt) - 8 - 2  # less the match and bonuses


def test_a_prefill_that_outlasts_the_deadline_is_sent_in_smaller_chunks(services, endless):
    drafter = services.drafter(endless, prefix_cache=False, kv_cache_tokens=models.LONG)
    roll_out, stalls = drafter.engine.backend.roll_out, []

    def slow_at_length(rollouts):
        if any(len(rollout.segment.tokens) > 300 for rollout in rollouts):
            stalls.append(time.sleep(1))
        return roll_out(rollouts)

    drafter.engine.backend.roll_out = slow_at_length
    verifier = services.verifier(endless, kv_cache_tokens=models.LONG)
    client = services.gateway(endless, verifier, drafter, draft_timeout=0.5).client
    with closing(client.stream([3] * 400, seed=0)) as pieces:
        assert any(len(piece.token_ids) > 1 for piece in pieces)
    assert stalls


def test_a_drafter_reads_a_prompt_only_if_the_reply_can_repay_it(services, endless):
    front = services.serve(endless, endless, num_draft_tokens=None)
    front.follow(DraftPlan(4, catch_up_ratio=10))

    def num_drafted(first, max_tokens):
        reply = front.client.generate([first, *[3] * 399], seed=0, max_tokens=max_tokens)
        return sum(draft_counts([reply]))

    planner = front.gateway.lanes[0].drafting.planner
    with mock.patch.object(planner, "observe_skipped_prefill") as skipped:
        assert num_drafted(3, max_tokens=30) == 0
    assert skipped.called
    assert num_drafted(4, max_tokens=50) > 0
    assert num_drafted(4, max_tokens=30) > 0  # the prompt is cached
