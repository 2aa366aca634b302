"""Logprobs and logit processing under speculation, against transformers' logits."""

import math

import pytest
import torch

from tests.support import models
from tests.support.services import Services, ask, bits, crowd, draft_counts
from tests.support.tokenizers import EOS, TOKENIZER, ids

PROMPT = ids("Hello world and the 世界 pizza never miss the tokens")
CLOSE = 2e-4  # two fp32 programs that add in different orders


@pytest.fixture(scope="module")
def oracle():
    return models.llama()


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return [
        models.save(model, tmp_path_factory.mktemp("fp32"), torch.float32)
        for model in (models.llama(), models.blurred(models.llama()))
    ]


@pytest.fixture(scope="module")
def clients(pair):
    """With the drafter and short prefill chunks, and with neither."""
    with Services() as services:
        yield (
            services.serve(*pair, num_draft_tokens=2, prefill_chunk_tokens=5).client,
            services.serve(pair[0]).client,
        )


@pytest.fixture
def generate(clients):
    def send(**parameters):
        request = ask(PROMPT, **{"seed": 2, "max_tokens": 60, "ignore_eos": True, **parameters})
        reply, reference = map(request.send, clients)
        assert bits(reply) == bits(reference)
        # So there were accepted tokens, corrections, and bonuses after full runs.
        assert len(reply.token_ids) < 60 or min(draft_counts([reply])) > 0
        return reply

    return send


def logits_before(oracle, reply):
    """[tokens, vocab]: the row from which each token of the reply was picked."""
    return oracle(torch.tensor([[*PROMPT, *reply.token_ids]])).logits[0, len(PROMPT) - 1 : -1]


def check(entries, tokens, logits, count):
    for entry, token, row in zip(entries, tokens, logits.log_softmax(-1), strict=True):
        best = row.topk(min(count, int(row.isfinite().sum())))
        assert entry.token_id == token
        assert entry.logprob == pytest.approx(float(row[token]), abs=CLOSE)
        assert [top.token_id for top in entry.top] == best.indices.tolist()
        assert [top.logprob for top in entry.top] == pytest.approx(best.values.tolist(), abs=CLOSE)
        assert all(top.logprob == entry.logprob for top in entry.top if top.token_id == token)


@pytest.mark.parametrize("count", [0, 1, 5])
@pytest.mark.parametrize("sampling", [{"temperature": 0.6}, {"top_k": 1}, {"presence_penalty": 2}])
def test_logprobs_are_the_targets_raw_ones_by_default(generate, oracle, count, sampling):
    reply = generate(logprobs=count, **sampling)
    assert reply.logprobs_mode == "raw"
    check(reply.logprobs, reply.token_ids, logits_before(oracle, reply), count)


@pytest.mark.parametrize("top_k", [0, 3, 1])
def test_sampled_logprobs_describe_what_was_drawn_from(generate, oracle, top_k):
    reply = generate(logprobs=5, logprobs_mode="sampled", temperature=0.6, top_k=top_k)
    logits = logits_before(oracle, reply) / 0.6
    if top_k:
        logits[logits < logits.topk(top_k).values[:, -1:]] = -math.inf
    assert reply.logprobs_mode == "sampled"
    check(reply.logprobs, reply.token_ids, logits, 5)
    assert reply.token_ids == generate(temperature=0.6, top_k=top_k).token_ids


def test_every_processor_applies_at_every_position(generate, oracle):
    bias = {EOS: 100, 40: 4.5, 41: -100}
    reply = generate(
        logprobs=5,
        logprobs_mode="sampled",
        logit_bias=bias,
        repetition_penalty=1.1,
        frequency_penalty=-0.4,
        presence_penalty=0.2,
        min_p=0.1,
        min_tokens=59,
        ignore_eos=False,
    )
    logits = logits_before(oracle, reply)
    for position, row in enumerate(logits):
        before = reply.token_ids[:position]
        row[list(bias)] += torch.tensor(list(bias.values()))
        for token in {*PROMPT, *before}:
            row[token] *= 1 / 1.1 if row[token] > 0 else 1.1
            row[token] -= -0.4 * before.count(token) + 0.2 * (token in before)
        if position < 59:
            row[EOS] = -math.inf
        row[row < row.max() + math.log(0.1)] = -math.inf
    check(reply.logprobs, reply.token_ids, logits, 5)
    assert (reply.token_ids.index(EOS), reply.finish_reason) == (59, "stop")
    assert len(set(reply.token_ids)) < 55  # so there were repeats to count


@pytest.mark.parametrize("max_tokens", [0, 1, 60])
def test_prompt_logprobs(generate, oracle, max_tokens):
    reply = generate(echo=True, logprobs=3, max_tokens=max_tokens, temperature=0.5, top_k=20)
    check(reply.prompt_logprobs, PROMPT[1:], oracle(torch.tensor([PROMPT])).logits[0, :-1], 3)
    assert reply.prompt_token_ids == tuple(PROMPT)
    assert reply.prompt_text == TOKENIZER.decode(PROMPT)
    spelt = b"".join(entry.token_bytes for entry in reply.prompt_logprobs)
    assert b"Hello" + spelt == reply.prompt_text.encode()


def test_a_reply_scores_as_a_prompt_with_the_same_bits(generate, clients):
    """So a trainer that scores a rollout again sees the sampler's own numbers."""
    reply = generate(logprobs=2)
    scored = clients[0].generate([*PROMPT, *reply.token_ids], echo=True, logprobs=2, max_tokens=0)
    assert scored.prompt_logprobs[len(PROMPT) - 1 :] == reply.logprobs


def test_prompts_of_one_token_and_of_the_whole_context(clients):
    for length in (1, 512):
        reply = clients[1].generate([7] * length, echo=True, logprobs=0, max_tokens=0)
        assert len(reply.prompt_logprobs) == length - 1


def test_prompt_logprobs_survive_preemption(services, pair, clients):
    verifier = services.verifier(pair[0], kv_cache_tokens=128)
    front = services.gateway(pair[0], verifier, prefill_chunk_tokens=1)
    requests = [ask(PROMPT * (1 + n % 3), seed=n, echo=True, max_tokens=50) for n in range(8)]
    replies = crowd(front, requests)
    assert front.num_preemptions
    assert list(map(bits, replies)) == [bits(each.send(clients[1])) for each in requests]
