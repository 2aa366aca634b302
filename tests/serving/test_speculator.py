"""Trained MLP speculators through the real services. Equal output would prove nothing about one."""

from dataclasses import replace
from urllib.request import urlopen

import pytest
import torch

from gateway.fleet import discovery, membership
from gateway.rounds.planning import DraftPlan
from seedspec.errors import StartupError
from seedspec_cli.check.cases import PHRASE
from seedspec_engine.hidden_states import decode_state, encode_state
from tests.support import models, speculators
from tests.support.services import Services, ask, bits, crowd, draft_counts, together, wait_until
from tests.support.tokenizers import VOCAB_SIZE, ids, letters
from tests.support.waves import check_9441_waves

# With so few tokens to choose from, the last one says little of the next: the state has to.
FEW = {
    "temperature": 0,
    "max_tokens": 60,
    "logit_bias": dict.fromkeys(letters("abcdefghijklmnop"), 100),
}
WAVE_TOKENS = 20  # into a second page
PROMPTS = [ids(text) for text in ("Hello", "the world", "never miss", "pizza")]
LAYOUTS = {
    "untied": ({}, "speculator."),
    "tied": ({"tie_weights": True, "scale_input": True}, ""),
}


class Pupil:
    """A target, and a speculator that has learnt its replies to PROMPTS."""

    def __init__(self, folder, layout):
        config, prefix = LAYOUTS[layout]
        model = models.llama()
        self.target = models.save(model, folder / "target", torch.float32)
        with Services() as services:
            client = services.serve(self.target).client
            replies = [(prompt, client.generate(prompt, **FEW).token_ids) for prompt in PROMPTS]
        self.draft = speculators.trained(model, replies, **config).save(
            folder / "draft", prefix=prefix
        )
        self.states = torch.cat([speculators.hidden_states(model, [*p, *r]) for p, r in replies])

    def acceptance_by_stage(self, services, shift=None, acceptance="coupled"):
        """The share of drafts that are right up to each stage."""
        drafter = services.drafter(self.draft, quantize="int8")
        if shift is not None:
            plan = drafter.engine._plan
            drafter.engine._plan = lambda entry, held: plan(self._shifted(entry, shift), held)
        front = services.gateway(
            self.target, services.verifier(self.target), drafter, acceptance=acceptance
        )
        verdicts = []
        front.gateway.lanes[0].drafting.planner.observe_verdict = lambda *it: verdicts.append(it)
        together(front.client, [ask(prompt, **FEW) for prompt in PROMPTS])
        wait_until(lambda: drafter.is_empty)
        judged = [sum(count > stage for count, _ in verdicts) for stage in range(4)]
        agreed = [sum(count > stage for _, count in verdicts) for stage in range(4)]
        return (torch.tensor(agreed) / torch.tensor(judged).clamp(min=1)).cumprod(0)

    def _shifted(self, entry, shift):
        index = int((self.states - decode_state(entry.hidden_state)).norm(dim=1).argmin())
        return replace(entry, hidden_state=encode_state(self.states[index + shift]))


@pytest.fixture(scope="module", params=LAYOUTS)
def pupil(tmp_path_factory, request):
    return Pupil(tmp_path_factory.mktemp("pupil"), request.param)


@pytest.mark.parametrize("acceptance", ["coupled", "ratio"])
def test_every_stage_of_a_trained_speculator_is_accepted(services, pupil, acceptance):
    assert min(pupil.acceptance_by_stage(services, acceptance=acceptance)) > 0.9


def test_acceptance_collapses_if_the_hidden_state_is_off_by_one(services, pupil):
    assert min(pupil.acceptance_by_stage(services, shift=0)) > 0.9
    for shift in (-1, 1):
        rates = pupil.acceptance_by_stage(services, shift)
        assert max(rates) < 0.5
        assert rates[-1] < 0.25


def test_with_auto_its_runners_up_are_leaves(services, tmp_path):
    a, b = letters("ab")
    target = models.bigram(tmp_path / "target", models.bigram_logits({a: {a: 1.0}}))
    draft = speculators.constant(tmp_path / "draft", {b: 0.6, a: 0.4}, VOCAB_SIZE)
    front = services.serve(target, draft, num_draft_tokens=None)
    front.follow(DraftPlan(9, 0.1))
    reply = front.client.generate([a], temperature=0, max_tokens=7)
    assert (reply.token_ids, reply.usage.accepted_draft_tokens) == ((a,) * 7, 3)


@pytest.fixture(scope="module")
def speculator(tmp_path_factory, plain):
    """For `target`. It knows the greedy reply to one of the waves' two prompts."""
    options = {"temperature": 0, "max_tokens": WAVE_TOKENS, "return_token_ids": True}
    reply = plain.generate(PHRASE, **options)
    pairs = [(reply.prompt_token_ids, reply.token_ids)]
    model = models.without_eos(models.llama()).bfloat16().float()
    return speculators.trained(model, pairs, steps=40).save(tmp_path_factory.mktemp("speculator"))


@pytest.mark.parametrize("temperature", [0, 0.3])  # hotter, hardly a draft would be accepted
@pytest.mark.parametrize("acceptance", ["coupled", "ratio"])
def test_9441_waves(services, target, speculator, plain, acceptance, temperature):
    client = services.serve(target, speculator, acceptance=acceptance).client
    alone = plain if acceptance == "coupled" else client
    assert all(draft_counts(check_9441_waves(client, alone, temperature, WAVE_TOKENS)))


def test_only_a_speculator_is_sent_hidden_states(services, target, draft, speculator):
    for name, wanted in [(draft, False), ("suffix", False), (speculator, True)]:
        verifier, asked = services.verifier(target), set()
        step = verifier.engine.backend.step

        def noting(segments, hidden_states, step=step, asked=asked):
            asked.update([hidden_states] if segments else [])
            return step(segments, hidden_states=hidden_states)

        verifier.engine.backend.step = noting
        services.gateway(target, verifier, services.drafter(name)).client.generate(
            [5], max_tokens=9
        )
        assert asked == {wanted}


def test_under_the_ratio_rule_a_preempted_sequence_keeps_its_state(services, target, speculator):
    verifier = services.verifier(target, kv_cache_tokens=128)
    front = services.gateway(target, verifier, services.drafter(speculator), acceptance="ratio")
    requests = [ask("Hello world", seed=seed, max_tokens=100) for seed in range(4)]
    alone = [bits(request.send(front.client)) for request in requests]
    assert list(map(bits, crowd(front, requests))) == alone
    assert front.num_preemptions > 0


@pytest.mark.parametrize("size", [{"emb_dim": 64}, {"vocab_size": VOCAB_SIZE + 1}])
def test_a_speculator_for_another_model_is_refused(services, target, tmp_path, size):
    other = speculators.Speculator(**size).save(tmp_path)
    with pytest.raises(StartupError, match=f"'{other}' is for a model with .* and '{target}' has"):
        services.serve(target, other)


def test_under_the_ratio_rule_a_reply_may_start_between_two_speculators(
    services, target, speculator, monkeypatch
):
    """The old one has left its name, and the new one has not yet answered."""
    listed = ["127.0.0.2"]
    monkeypatch.setattr(discovery, "look_up", lambda _: listed)
    monkeypatch.setattr(membership, "_RESOLVE_SECONDS", 0.02)
    old = services.drafter(speculator, host="127.0.0.2")
    name, request = f"drafters.test:{old.port}", ask("Hello", seed=1, max_tokens=20)
    front = services.gateway(target, services.verifier(target), name, http=True, acceptance="ratio")
    expected = request.send(front.client)
    old.stop()
    listed[:] = ["127.0.0.3"]
    wait_until(lambda: not front.gateway.ready)
    wait_until(lambda: old.address not in urlopen(f"{front.url}/metrics").read().decode())

    pieces = front.client.stream(request.prompt, **request.parameters)
    first = next(pieces)
    services.drafter(speculator, old.port, host="127.0.0.3")
    assert bits(first.join([first, *pieces])) == bits(expected)
