"""A wrong drafter is only slow, so these look at what is drafted."""

import pytest

from draft_service.model_drafter import ModelDrafter
from draft_service.suffix_index import SuffixIndex
from gateway.planning import DraftPlan
from seedspec.protocol import ProposeEntry, Sampling
from tests.engine.test_worker_protocol import update
from tests.support import models
from tests.support.services import ask, bits, draft_counts, engine, wait_until
from tests.support.tokenizers import letters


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
    assert index.draft(2, 5, 0.0) == letters(expected)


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
        return len(drafter.propose([ProposeEntry(sent, 10, min_confidence)])[0])

    assert [length(A, least) for least in (0.9, 0.7, 0.5, 0.3, 0)] == [1, 2, 4, 6, 10]
    assert length(B, 0.9) == 10
    # With noise, it is how far ahead the winner came out.
    assert len({length(A, 0.8, seed=seed, temperature=1) for seed in range(30)}) > 2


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
