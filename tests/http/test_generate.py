"""/inference/v1/generate, as TRL, prime-rl and SkyRL call it."""

import pytest

from gateway.rounds import mask_budget
from tests.support.http import GENERATE
from tests.support.tokenizers import VOCAB_SIZE

PROMPT = list(range(10, 30))
USUAL = {"seed": 5, "max_tokens": 12, "logprobs": 2}


def generate(http, sampling, **beside):
    return http.post(GENERATE, token_ids=PROMPT, sampling_params=USUAL | sampling, **beside)


def test_it_gives_the_bits_of_grpc(http, front):
    sampling = {"n": 2, "top_k": 9, "top_p": 0.9, "temperature": 2.0, "prompt_logprobs": 0}
    extras = {"request_id": "trl-1", "features": None, "cache_salt": "v1", "return_token_ids": True}
    body = generate(http, sampling | {"output_kind": 2}, **extras)
    replies = front.client.generate_many([PROMPT], **USUAL, **sampling, return_sampling_mask=True)
    assert (body["request_id"], body["prompt_token_ids"]) == ("generate-tokens-trl-1", PROMPT)
    assert body["system_fingerprint"] == replies[0].fingerprint
    assert (len(body["prompt_logprobs"]), body["usage"]["completion_tokens"]) == (20, 24)
    ranks = set()
    for choice, reply in zip(body["choices"], replies, strict=True):
        assert (choice["token_ids"], choice["finish_reason"]) == ([*reply.token_ids], "length")
        assert choice["sampling_mask"] == list(map(list, reply.sampling_mask))
        for entry, own in zip(choice["logprobs"]["content"], reply.logprobs, strict=True):
            first, *rest = entry.pop("top_logprobs")
            assert (entry["token_id"], entry["logprob"]) == (own.token_id, own.logprob)
            assert (entry, entry["token"]) == (first, f"token_id:{own.token_id}")
            assert [(it["rank"], it["token_id"], it["logprob"]) for it in rest] == [
                (rank, *it[:2]) for rank, it in enumerate(own.top, 1) if it[0] != own.token_id
            ]
            ranks.add(entry["rank"])
    assert ranks == {1, 2, None}


def test_a_stream_adds_up_to_the_whole(http):
    sampling = USUAL | {"top_k": 4}
    (whole,) = generate(http, sampling)["choices"]
    chunks = http.stream(GENERATE, token_ids=PROMPT, sampling_params=sampling)
    for name in ("token_ids", "sampling_mask"):
        assert [it for chunk in chunks for it in chunk["choices"][0][name]] == whole[name]


@pytest.mark.parametrize(
    ("sampling", "has_masks"),
    [
        ({"top_k": 0, "top_p": 1.0, "min_p": 0.0}, False),
        ({"top_k": -1, "min_tokens": 1, "stop": None, "include_stop_str_in_output": True}, False),
        ({"top_k": 3, "return_sampling_mask": False}, False),
        ({"top_k": VOCAB_SIZE}, True),
        ({"top_p": 0.5}, True),
        ({"min_p": 0.5}, True),
        ({"structured_outputs": {"regex": "a+"}, "return_sampling_mask": True}, True),
    ],
)
def test_only_a_request_that_filters_pays_for_masks(http, monkeypatch, sampling, has_masks):
    counted = []
    monkeypatch.setattr(mask_budget, "_most_ids", lambda *work: counted.append(work) or 0)
    (choice,) = generate(http, sampling)["choices"]
    assert (choice["sampling_mask"] is not None, bool(counted)) == (has_masks, has_masks)


@pytest.mark.parametrize(
    ("sampling", "beside", "field"),
    [
        ({"top_p": 2}, {}, "sampling_params.top_p"),
        ({"max_tokens": 10**6}, {}, "sampling_params.max_tokens"),
        ({"logit_bias": {"a": 1}}, {}, "sampling_params.logit_bias"),
        ({"structured_outputs": {"choice": []}}, {}, "sampling_params.structured_outputs.choice"),
        ({"logprob_token_ids": [1]}, {}, "sampling_params.logprob_token_ids"),
        ({"priority": 1}, {"priority": 2}, "priority"),
        ({}, {"cache_salt": "a" * 999}, "cache_salt"),
        ({}, {"token_ids": [VOCAB_SIZE]}, "token_ids"),
        ({}, {"token_ids": []}, "token_ids"),
        ({}, {"features": {"mm_hashes": {}}}, "features"),
        ({}, {"output_mode": "text"}, "output_mode"),
    ],
)
def test_a_refusal_names_the_bodys_own_field(http, sampling, beside, field):
    body = {"token_ids": PROMPT, "sampling_params": sampling, **beside}
    status, refusal = http.call("POST", GENERATE, body)
    assert (status, refusal["error"]["param"]) == (400, field)
