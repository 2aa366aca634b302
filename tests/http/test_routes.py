"""What the routes return, and that it is what gRPC returns."""

import itertools

import pytest

from seedspec import Chat
from tests.support import models, tokenizers
from tests.support.http import CHAT, COMPLETIONS, Http
from tests.support.tokenizers import BOS, ids

HELLO = [{"role": "user", "content": "Hello"}]
EVERYTHING = {
    "seed": -(2**63),
    "n": 2,
    "max_tokens": 40,
    "min_tokens": 10,
    "temperature": 0.7,
    "top_k": 50,
    "top_p": 0.9,
    "min_p": 0.01,
    "presence_penalty": 0.3,
    "frequency_penalty": -0.1,
    "repetition_penalty": 1.1,
    "logit_bias": {40: 2.2},
    "stop": ["q"],
    "stop_token_ids": [50],
    "ignore_eos": True,
    "logprobs_mode": "sampled",
    "return_token_ids": True,
}


def test_completions_give_grpcs_bits(http, speculative):
    prompts = ["Hello", "world"]
    body = http.post(COMPLETIONS, prompt=prompts, logprobs=2, **EVERYTHING)
    replies = speculative.generate_many(prompts, logprobs=2, **EVERYTHING)
    assert [
        (c["index"], c["text"], c["token_ids"], c["prompt_token_ids"], c["finish_reason"])
        for c in body["choices"]
    ] == [
        (r.index, r.text, [*r.token_ids], [*r.prompt_token_ids], r.finish_reason) for r in replies
    ]
    assert [c["logprobs"]["token_logprobs"] for c in body["choices"]] == [
        [entry.logprob for entry in reply.logprobs] for reply in replies
    ]
    assert (body["seed"], body["system_fingerprint"]) == (-(2**63), replies[0].fingerprint)
    assert (body["object"], body["logprobs_mode"]) == ("text_completion", "sampled")
    usage, generated = body["usage"], sum(len(reply.token_ids) for reply in replies)
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (4, generated)
    assert usage["total_tokens"] == 4 + generated
    assert min(usage["completion_tokens_details"].values()) > 0


def test_chat_gives_grpcs_bits(http, speculative):
    body = http.post(CHAT, messages=HELLO, logprobs=True, top_logprobs=3, **EVERYTHING)
    replies = speculative.generate_many([Chat(HELLO)], logprobs=3, **EVERYTHING)
    assert body["prompt_token_ids"] == list(replies[0].prompt_token_ids)
    for choice, reply in zip(body["choices"], replies, strict=True):
        assert (choice["message"]["content"], choice["token_ids"]) == (
            reply.text,
            [*reply.token_ids],
        )
        assert [
            [(each["logprob"], bytes(each["bytes"])) for each in (entry, *entry["top_logprobs"])]
            for entry in choice["logprobs"]["content"]
        ] == [[(each.logprob, each.token_bytes) for each in (e, *e.top)] for e in reply.logprobs]


def add_up(value, more):
    """Merges a chunk's choice into those before it, as a client does."""
    if isinstance(value, dict) and more is not None:
        return {key: add_up(value.get(key), more.get(key)) for key in {**value, **more}}
    if value is None or more is None or isinstance(value, int):
        return value if more is None else more
    return value + more


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": ["Hello", "世界"], "logprobs": 2, "echo": True}),
        (COMPLETIONS, {"prompt": "Hello", "return_token_ids": False}),
        (CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 1}),
    ],
)
def test_a_stream_adds_up_to_the_whole(http, path, body):
    body = {**EVERYTHING, **body}
    whole = http.post(path, **body)
    *chunks, last = http.stream(path, **body, stream_options={"include_usage": True})
    choices = {}
    for chunk in chunks:
        (choice,) = chunk["choices"]
        assert (chunk["id"], chunk["seed"], chunk["usage"]) == (last["id"], whole["seed"], None)
        if "delta" in choice:
            choice["message"] = choice.pop("delta")
        choices[choice["index"]] = add_up(choices.get(choice["index"]), choice)
    assert len(chunks) > 2 * len(choices)
    assert [choices[index] for index in sorted(choices)] == whole["choices"]
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], whole["usage"]["total_tokens"])
    assert not any("usage" in chunk for chunk in http.stream(path, **body))


def test_the_four_forms_of_a_prompt(http):
    tokens = [BOS, *ids("Hello")]
    texts = [
        [choice["text"] for choice in http.post(COMPLETIONS, prompt=prompt, seed=1)["choices"]]
        for prompt in ("Hello", tokens, ["Hello"] * 2, [tokens] * 2)
    ]
    assert texts == [texts[0], texts[0], texts[0] * 2, texts[0] * 2]


def test_token_limits_are_openais(http):
    def length(path, **body):
        return http.post(path, seed=0, ignore_eos=True, **body)["usage"]["completion_tokens"]

    assert length(COMPLETIONS, prompt="Hello") == 16
    assert length(COMPLETIONS, prompt=[5] * 400, max_tokens=None) == 112
    assert length(CHAT, messages=HELLO, max_completion_tokens=7) == 7
    assert length(CHAT, messages=HELLO) > 400


def test_an_unseeded_reply_replays_from_its_seed(http):
    first, other = (http.post(COMPLETIONS, prompt="Hello") for _ in range(2))
    assert http.post(COMPLETIONS, prompt="Hello", seed=first["seed"])["choices"] == first["choices"]
    assert first["seed"] != other["seed"]


def test_text_parts_and_the_developer_role(http):
    def seen(*messages):
        body = http.post(CHAT, messages=messages, max_tokens=1, return_token_ids=True)
        return body["prompt_token_ids"]

    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    assert seen(
        {"role": "developer", "content": parts}, {"role": "user", "content": parts, "type": "text"}
    ) == seen({"role": "system", "content": "Hello"}, *HELLO)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_what_lm_eval_sends(http, max_tokens):
    greedy = http.post(COMPLETIONS, prompt=[5, 6], temperature=0, return_token_ids=True)
    prompts = [[5, 6, *greedy["choices"][0]["token_ids"]], ids("Hello world 世界")]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "temperature": 0, "seed": 1234}
    choices = http.post(COMPLETIONS, max_tokens=max_tokens, **body)["choices"]
    assert choices == http.post(COMPLETIONS, max_tokens=max_tokens, **body)["choices"]
    is_top = []
    for prompt, choice in zip(prompts, choices, strict=True):
        logprobs = choice["logprobs"]
        assert {len(each) for each in logprobs.values()} == {len(prompt) + max_tokens}
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        rows = list(
            zip(*map(logprobs.get, ["tokens", "token_logprobs", "top_logprobs"]), strict=True)
        )
        assert all(top[token] == value for token, value, top in rows[1:])
        is_top.append(all(value == max(top.values()) for _, value, top in rows[2:]))
    assert is_top == [True, False]


@pytest.mark.parametrize("kind", [tokenizers.byte_level, tokenizers.sentencepiece])
def test_bytes_and_offsets_of_split_characters(services, tmp_path, kind):
    tokenizer = kind()
    prompt = tokenizer.encode("the é").ids
    script = [*prompt[1:], *ids("世 END", tokenizer)]
    model = models.scripted(tmp_path, script, tokenizer=tokenizer, template="<s>the é")
    http = Http(services.serve(model, model, http=True).url)

    (choice,) = http.post(CHAT, messages=HELLO, logprobs=True)["choices"]
    *entries, _ = choice["logprobs"]["content"]
    spelt = bytes(itertools.chain.from_iterable(entry["bytes"] for entry in entries))
    assert spelt.decode() == ("世 END" if tokenizer.decoder.decode(["▁"]) else " 世 END")
    assert choice["message"]["content"] == "世 END"
    assert entries[-2]["token"] == "bytes:\\x96"

    for sent in ("the é", prompt):
        (choice,) = http.post(COMPLETIONS, prompt=sent, echo=True, logprobs=0)["choices"]
        logprobs, text = choice["logprobs"], choice["text"]
        offsets = dict(zip(logprobs["tokens"], logprobs["text_offset"], strict=True))
        assert offsets["bytes:\\xc3"] == offsets["bytes:\\xa9"] == text.index("é")
        assert offsets["bytes:\\x96"] == text.index("世")
        assert (offsets[" END"], offsets["</s>"]) == (text.index(" END"), len(text))


@pytest.mark.parametrize(
    ("body", "parameters"),
    [
        ({"response_format": {"type": "text"}}, {}),
        ({"response_format": {"type": "json_object"}}, {"json_object": True}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}},
            {"json_schema": {}},
        ),
        ({"structured_outputs": {"json": {"type": "array"}}}, {"json_schema": {"type": "array"}}),
        ({"structured_outputs": {"json_object": True}}, {"json_object": True}),
        ({"structured_outputs": {"regex": "[ab]+"}}, {"regex": "[ab]+"}),
        ({"structured_outputs": {"choice": ["a", "b"]}}, {"choice": ["a", "b"]}),
        ({"guided_json": '{"type": "array"}'}, {"json_schema": {"type": "array"}}),
        ({"guided_regex": "[ab]+"}, {"regex": "[ab]+"}),
        ({"guided_choice": ["a", "b"]}, {"choice": ["a", "b"]}),
    ],
)
def test_each_way_to_ask_for_structured_output(http, speculative, body, parameters):
    expected = speculative.generate(HELLO, seed=1, max_tokens=20, **parameters).text
    (choice,) = http.post(CHAT, messages=HELLO, seed=1, max_tokens=20, **body)["choices"]
    assert choice["message"]["content"] == expected


def test_models_health_and_readiness(http, speculative):
    served = speculative.model()
    status, listing = http.call("GET", "/v1/models")
    (model,) = listing["data"]
    assert (status, model["id"], model["max_model_len"]) == (200, served.name, 512)
    assert model["fingerprint_parts"] == served.fingerprint_parts
    assert http.call("GET", f"/v1/models/{served.name}") == (200, model)
    assert http.call("GET", "/health") == http.call("GET", "/ready") == (200, {"status": "ok"})
