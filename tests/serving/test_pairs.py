"""Targets and drafters that differ in context, padding or tokenizer."""

import pytest
import torch

from seedspec.errors import StartupError
from tests.support import models, tokenizers
from tests.support.services import ask, bits, draft_counts
from tests.support.tokenizers import VOCAB_SIZE


def test_drafts_stop_at_the_end_of_the_drafters_context(services, target, plain):
    drafter = services.drafter(target, max_model_len=40, prefix_cache=False)
    client = services.gateway(target, services.verifier(target), drafter, 8).client
    for length, drafted in [(10, 27), (36, 4), (39, 1), (40, 0), (100, 0)]:
        request = ask([7] * length, seed=1, max_tokens=80)
        reply = request.send(client)
        assert bits(reply) == bits(request.send(plain))
        assert draft_counts([reply]) == (drafted, 0)


@pytest.mark.parametrize("room", [1, 2, 3, 9, 10, 11])
def test_lookahead_stays_inside_the_targets_context(services, tmp_path, room):
    """GPT-2 has no position to give a token beyond it."""
    model = models.save(models.gpt2(n_positions=48), tmp_path)
    request = ask([7] * (48 - room), seed=1)
    reply = request.send(services.serve(model, model, num_draft_tokens=8).client)
    assert bits(reply) == bits(request.send(services.serve(model).client))
    assert (len(reply.token_ids), reply.finish_reason) == (room, "length")


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_heads_padded_to_different_sizes(services, tmp_path, backend):
    def padded(extra):
        logits = torch.zeros(VOCAB_SIZE + extra, VOCAB_SIZE + extra)
        logits[:, VOCAB_SIZE:] = 30.0  # padding would win every time
        return models.bigram(tmp_path / str(extra), logits, eos=[])

    verifier = services.verifier(padded(5), backend=backend)
    drafter = services.drafter(padded(64), backend=backend)
    client = services.gateway(verifier.engine.info.model, verifier, drafter).client
    reply = client.generate("Hello", seed=1, max_tokens=30, logprobs=5)
    emitted = {*reply.token_ids, *(top.token_id for entry in reply.logprobs for top in entry.top)}
    assert max(emitted) < VOCAB_SIZE == client.model().vocab_size
    assert reply.logprobs[0].logprob == pytest.approx(-torch.tensor(VOCAB_SIZE).log().item())
    assert reply.usage.accepted_draft_tokens > 20


def test_a_drafter_with_another_tokenizer_of_the_same_size(services, target, tmp_path):
    other = tokenizers.byte_level(tokenizers.WORDS[::-1])
    assert other.get_vocab_size() == VOCAB_SIZE
    draft = models.save(models.llama(), tmp_path, tokenizer=other)
    with pytest.raises(StartupError, match="another tokenizer") as refusal:
        services.serve(target, draft)
    assert target in str(refusal.value)
    assert draft in str(refusal.value)
