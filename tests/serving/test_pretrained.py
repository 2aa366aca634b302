"""SmolLM2-360M, drafted by SmolLM2-135M."""

import pytest

from seedspec_engine.host import default_threads
from tests.support.services import Services, ask, bits, draft_counts
from tests.support.waves import check_9441_waves

pytestmark = [pytest.mark.hub, pytest.mark.large]

TARGET, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def clients():
    """With the drafter, and without."""
    with Services() as services:
        verifier = services.verifier(TARGET, threads=default_threads())
        drafter = services.drafter(DRAFT, threads=default_threads())
        yield [services.gateway(TARGET, verifier, each).client for each in (drafter, None)]


def test_a_question_is_answered(clients):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    speculative, plain = (ask(question, seed=0, temperature=0).send(each) for each in clients)
    assert "Paris" in plain.text
    assert plain.finish_reason == "stop"
    assert bits(speculative) == bits(plain)


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_9441_waves(clients, temperature):
    replies = check_9441_waves(*clients, temperature, max_tokens=16)
    accepted, rejected = draft_counts(replies)
    assert accepted > rejected / 2 > 0
    if temperature == 0:
        assert "will never miss any tokens" in replies[-6].text
