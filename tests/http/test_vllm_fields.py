"""The fields that clients written for vLLM send, and what they read."""

import json
import logging
from contextlib import closing

import pytest
from tokenizers import Tokenizer, normalizers, processors

from tests.support import models, tokenizers
from tests.support.http import CHAT, COMPLETIONS, Http
from tests.support.services import Services, wait_until
from tests.support.tokenizers import BOS, END_OF_TURN, EOS, TOKENIZER, ids

HELLO = [{"role": "user", "content": "Hello"}]
BASE = {COMPLETIONS: {"prompt": "Hello"}, CHAT: {"messages": HELLO}}
SCRIPT = [*ids("the"), END_OF_TURN, *ids(" END and")]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """It answers a prompt of one token with SCRIPT, as it does any chat."""
    model = models.scripted(tmp_path_factory.mktemp("scripted"), SCRIPT, template="<s>")
    with Services() as services:
        yield Http(services.serve(model, http=True).url)


def text_of(choice):
    return choice["message"]["content"] if "message" in choice else choice["text"]


@pytest.mark.parametrize("path", BASE)
@pytest.mark.parametrize(
    ("fields", "text", "stop_reason"),
    [
        ({}, "the END and", None),
        ({"skip_special_tokens": False}, "the<|end|> END and", None),
        ({"stop": "END"}, "the ", "END"),
        ({"stop": "END", "include_stop_str_in_output": True}, "the END", "END"),
        ({"stop_token_ids": [END_OF_TURN]}, "the", END_OF_TURN),
        ({"stop_token_ids": [EOS], "ignore_eos": True}, "the END and", EOS),
        ({"max_tokens": 1}, "the", None),
    ],
)
def test_what_ends_a_reply_and_what_it_shows(scripted, path, fields, text, stop_reason):
    body = {**({"messages": HELLO} if path == CHAT else {"prompt": [BOS]}), **fields}
    (choice,) = scripted.post(path, **body)["choices"]
    assert (text_of(choice), choice["stop_reason"]) == (text, stop_reason)
    assert scripted.stream(path, **body)[-1]["choices"][0]["stop_reason"] == stop_reason


@pytest.mark.parametrize("path", BASE)
def test_rules_for_tokens(http, path):
    def reply(**fields):
        asked = {"seed": 1, "max_tokens": 12, "return_token_ids": True, **fields}
        return http.post(path, **BASE[path], **asked)["choices"][0]

    a, b = ids("a") + ids("b")
    assert set(reply(allowed_token_ids=[a, b])["token_ids"]) == {a, b}
    assert set(reply(allowed_token_ids=[a, b], bad_words=["a"])["token_ids"]) == {b}
    assert text_of(reply(structured_outputs={"grammar": 'root ::= "a" "b"'})) == "ab"
    assert text_of(reply(guided_grammar='start: "b" "a"')) == "ba"


def test_what_becomes_of_a_prompt(http):
    def seen(path, **fields):
        body = http.post(path, **{**BASE[path], **fields}, max_tokens=1, return_token_ids=True)
        return (body if path == CHAT else body["choices"][0])["prompt_token_ids"]

    assert seen(COMPLETIONS, add_special_tokens=True) == [BOS, *ids("Hello")]
    assert seen(COMPLETIONS, add_special_tokens=False) == ids("Hello")
    assert seen(COMPLETIONS, prompt=[*range(3, 203)] * 3, truncate_prompt_tokens=2) == [201, 202]
    assert seen(CHAT, truncate_prompt_tokens=3) == seen(CHAT)[-3:]


@pytest.mark.parametrize("path", BASE)
def test_usage_in_every_chunk(http, path):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {**BASE[path], "seed": 2, "n": 2, "max_tokens": 9, "return_token_ids": True}
    *chunks, last = http.stream(path, **body, stream_options=options)
    prompt, counts = last["usage"]["prompt_tokens"], [0, 0]
    for chunk in chunks:
        (choice,) = chunk["choices"]
        counts[choice["index"]] += len(choice.get("token_ids", ()))
        own = counts[choice["index"]]
        assert chunk["usage"] == {
            "prompt_tokens": prompt,
            "completion_tokens": own,
            "total_tokens": prompt + own,
        }
    assert (counts, last["usage"]["completion_tokens"]) == ([9, 9], 18)
    alone = http.stream(path, **body, stream_options={"continuous_usage_stats": True})
    assert not any("usage" in chunk for chunk in alone)


def test_a_hundred_logprobs_with_tokens_as_ids(http, speculative):
    asked = {"seed": 1, "max_tokens": 2, "return_tokens_as_token_ids": True}

    def named(entries):
        return [f"token_id:{entry.token_id}" for entry in entries]

    (choice,) = http.post(COMPLETIONS, prompt=[5, 6], echo=True, logprobs=100, **asked)["choices"]
    reply = speculative.generate([5, 6], echo=True, logprobs=100, seed=1, max_tokens=2)
    assert choice["logprobs"]["tokens"] == ["token_id:5", "token_id:6", *named(reply.logprobs)]
    assert [*choice["logprobs"]["top_logprobs"][-1]][:100] == named(reply.logprobs[-1].top)

    body = http.post(CHAT, messages=HELLO, logprobs=True, top_logprobs=100, **asked)
    entry = body["choices"][0]["logprobs"]["content"][0]
    own = speculative.generate(HELLO, logprobs=100, seed=1, max_tokens=2).logprobs[0]
    assert [it["token"] for it in (entry, *entry["top_logprobs"])] == named([own, *own.top])
    assert (len(own.top), bytes(entry["bytes"])) == (100, own.token_bytes)


@pytest.mark.parametrize("path", BASE)
@pytest.mark.parametrize("count", [0, 100])
def test_prompt_logprobs(http, speculative, path, count):
    prompt = HELLO if path == CHAT else "the pizza and the world never miss tokens"
    asked = {"prompt_logprobs": count, "max_tokens": 2, "seed": 1}
    body = {"messages" if path == CHAT else "prompt": prompt, **asked}
    whole = http.post(path, **body)
    first, *rest = (whole if path == CHAT else whole["choices"][0])["prompt_logprobs"]
    assert first is whole["choices"][0]["logprobs"] is None
    own_ranks = set()
    for got, entry in zip(rest, speculative.generate(prompt, **asked).prompt_logprobs, strict=True):
        ranks = {it.token_id: rank for rank, it in enumerate(entry.top, 1)}
        own_ranks.add(ranks.get(entry.token_id))
        assert next(iter(got)) == str(entry.token_id)
        assert {int(token): (it["logprob"], it["rank"]) for token, it in got.items()} == {
            it.token_id: (it.logprob, ranks.get(it.token_id)) for it in (entry, *entry.top)
        }
        assert got[str(entry.token_id)]["decoded_token"] == entry.token_bytes.decode()
    assert None in own_ranks
    assert (len(own_ranks) > 1) == bool(count)
    holders = [it if path == CHAT else it["choices"][0] for it in http.stream(path, **body)]
    assert [it["prompt_logprobs"] for it in holders if "prompt_logprobs" in it] == [[first, *rest]]


@pytest.mark.parametrize("echo", [False, True])
def test_prompt_logprobs_leave_the_others_as_they_were(http, echo):
    body = {"prompt": "Hello world", "echo": echo, "logprobs": 1, "seed": 1}
    (without,) = http.post(COMPLETIONS, **body)["choices"]
    (choice,) = http.post(COMPLETIONS, **body, prompt_logprobs=5)["choices"]
    assert [len(it) >= 5 for it in choice.pop("prompt_logprobs")[1:]] == [True, True]
    assert choice == without


def test_each_prompt_reports_its_own_seed(http):
    asked = {"prompt": [[5], [6]], "n": 2, "seed": 3}
    body = http.post(COMPLETIONS, **asked, seed_scope="prompt")
    seeds = [choice["seed"] for choice in body["choices"]]
    assert (len({3, *seeds}), seeds[::2], body["seed"]) == (3, seeds[1::2], seeds[0])
    again = http.post(COMPLETIONS, prompt=[6], n=2, seed=seeds[2], seed_scope="request")
    assert [*map(text_of, again["choices"])] == [*map(text_of, body["choices"][2:])]
    assert "seed" not in again["choices"][0]


@pytest.mark.parametrize(("path", "prefix"), [(COMPLETIONS, "cmpl-"), (CHAT, "chatcmpl-")])
@pytest.mark.parametrize("max_tokens", [1, 9999])
def test_a_clients_own_request_id(http, caplog, path, prefix, max_tokens):
    caplog.set_level(logging.INFO, "gateway")
    body = {**BASE[path], "request_id": "run/7", "max_tokens": max_tokens}
    with closing(http.send("POST", path, body)) as connection:
        response = connection.getresponse()
        assert response.getheader("x-request-id") == f"{prefix}run/7"
        assert json.load(response).get("id") == (f"{prefix}run/7" if max_tokens == 1 else None)
    wait_until(lambda: caplog.records)
    assert caplog.records[-1].fields["id"] == f"{prefix}run/7"


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (COMPLETIONS, {"prompt": [5] * 600}, "prompt"),
        (COMPLETIONS, {"prompt": "a" * 200_000}, "prompt"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 600}]}, "messages"),
        (CHAT, {"max_completion_tokens": 510}, "max_completion_tokens"),
    ],
)
def test_a_prompt_that_is_too_long(http, path, fields, param):
    status, body = http.call("POST", path, {**BASE[path], **fields})
    error = body["error"]
    assert (status, error["code"], error["param"]) == (400, "context_length_exceeded", param)
    assert error["message"].endswith("this model's maximum context length is 512 tokens")


def altered_tokenizer():
    """It lacks the byte 4, as SmolLM2's does, composes accents, and trims spaces off offsets."""
    settings = json.loads(tokenizers.byte_level(["Log", "the", "sky", "is", "blue"]).to_str())
    vocabulary = settings["model"]["vocab"]
    vocabulary["unused"] = vocabulary.pop(chr(0x104))
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    tokenizer.normalizer = normalizers.NFC()
    trimming = processors.ByteLevel(trim_offsets=True)
    tokenizer.post_processor = processors.Sequence([trimming, tokenizer.post_processor])
    return tokenizer


def test_offsets_where_the_tokenizer_changes_the_text(services, tmp_path):
    model = models.scripted(tmp_path, [], tokenizer=altered_tokenizer())
    http = Http(services.serve(model, http=True).url)
    for prompt, offsets in {
        "Log:\x04 the sky is blue": [0, 3, 5, 9, 13, 16],
        "Cafe\u0301 is  blue": [0, 1, 2, 3, 3, 5, 8, 9],
        "\x04\x04:\x04; is": [2, 4, 5],
        "is<|end|> is": [0, 2, 9],
    }.items():
        for has_bos in (False, True):
            body = {"prompt": prompt, "add_special_tokens": has_bos, "echo": True, "logprobs": 0}
            (choice,) = http.post(COMPLETIONS, **body)["choices"]
            assert choice["logprobs"]["text_offset"] == [0] * has_bos + offsets + [len(prompt)]
    (choice,) = http.post(COMPLETIONS, prompt="<s>is", echo=True, logprobs=0)["choices"]
    assert choice["logprobs"]["text_offset"] == [0, 3, 5]


def test_tokenize_and_detokenize(http):
    assert http.post("/tokenize", prompt="Hello world", return_token_strs=True) == {
        "count": 3,
        "max_model_len": 512,
        "tokens": [BOS, *ids("Hello world")],
        "token_strs": ["<s>", "Hello", "Ġworld"],
    }
    long = "世 the<|end|>" * 200  # more than the context
    tokens = http.post("/tokenize", prompt=long, add_special_tokens=False)["tokens"]
    assert (tokens, http.post("/detokenize", tokens=tokens)) == (ids(long), {"prompt": long})
    assert http.post("/detokenize", tokens=[]) == {"prompt": ""}
    seen = http.post(CHAT, messages=HELLO, max_tokens=1, return_token_ids=True)
    assert http.post("/tokenize", messages=HELLO)["tokens"] == seen["prompt_token_ids"]


def test_detokenize_drops_the_space_that_sentencepiece_adds(services, tmp_path):
    model = models.scripted(tmp_path, [], tokenizer=tokenizers.sentencepiece(), template=None)
    http = Http(services.serve(model, http=True).url)
    tokens = http.post("/tokenize", prompt="the é", add_special_tokens=False)["tokens"]
    assert http.post("/detokenize", tokens=tokens) == {"prompt": "the é"}
    info = http.call("GET", "/tokenizer_info")[1]
    assert (info["eos_token"], info["chat_template"]) == ("</s>", None)


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, 400, "prompt"),
        ("/tokenize", {"messages": []}, 400, "messages"),
        ("/tokenize", {"prompt": "a" * 4_000_000}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, "model"),
        ("/tokenize", b" " * (8 * 2**20 + 1), 413, None),
        ("/detokenize", {"tokens": [TOKENIZER.get_vocab_size()]}, 400, "tokens"),
        ("/detokenize", {"tokens": [-1]}, 400, "tokens"),
        ("/detokenize", {"tokens": [5] * (2**18 + 1)}, 400, "tokens"),
    ],
    ids=range(9),
)
def test_what_the_tokenizers_routes_refuse(http, path, body, status, param):
    got, reply = http.call("POST", path, body)
    assert (got, reply["error"]["param"]) == (status, param)


def test_the_tokenizers_routes_need_the_key(services, target):
    http = Http(services.serve(target, http=True, settings={"api_keys": ("k",)}).url)
    asked = [("POST", "/tokenize", {}), ("POST", "/detokenize", {}), ("GET", "/tokenizer_info")]
    assert [http.call(*each)[0] for each in asked] == [401] * 3


def test_tokenizer_info(http):
    assert http.call("GET", "/tokenizer_info")[1] == {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": None,
        "chat_template": tokenizers.TEMPLATE,
        "model_max_length": 512,
    }
