"""The request fields and the flags that are vLLM's, and `seed_scope`, over gRPC."""

import hashlib
import json
from pathlib import Path

import pytest

from gateway.config import ReplySettings
from seedspec import Chat, InvalidRequestError
from seedspec.errors import StartupError
from tests.support import models
from tests.support.services import bits
from tests.support.tokenizers import BOS, END_OF_TURN, EOS, ids, letters

CHAT = Chat([{"role": "user", "content": "Hi"}])


@pytest.fixture
def scripted(services, tmp_path):
    model = models.scripted(tmp_path, [*ids("Hello"), END_OF_TURN, *ids(" world END the")])
    return services.serve(model, model).client


def proved(client, prompt, **parameters):
    """Returns a reply, and the version of its receipt, which proves."""
    reply = client.generate(prompt, return_receipt=True, **parameters)
    assert client.replay(reply.receipt).finding == ""
    return reply, json.loads(reply.receipt)["receipt_version"]


def test_what_a_replys_text_keeps(scripted):
    keeps, shows = {"include_stop_str_in_output": True}, {"skip_special_tokens": False}
    for parameters, text, version in [
        ({"stop": "<|end|>"}, "Hello", 1),
        ({"stop": "o<|end|> w"}, "Hell", 1),
        ({"stop": "<|end|>x"}, "Hello world END the", 1),
        ({"stop": "o w"}, "Hell", 1),
        ({"stop": "<|end|>", "min_tokens": 2}, "Hello world END the", 1),
        ({"stop": "<|end|>", **keeps}, "Hello", 2),
        ({"stop": "<|end|>", **keeps, **shows}, "Hello<|end|>", 2),
        ({"stop": "EN", **keeps}, "Hello world EN", 2),
        ({"stop_token_ids": ids(" END"), **keeps}, "Hello world END", 2),
        (shows, "Hello<|end|> world END the", 2),
        (keeps | shows, "Hello<|end|> world END the</s>", 2),
    ]:
        reply, receipt_version = proved(scripted, [BOS], **parameters)
        assert (reply.text, reply.finish_reason, receipt_version) == (text, "stop", version)
    assert scripted.generate([BOS], stop="<|end|>").token_ids == (*ids("Hello"), END_OF_TURN)


def test_an_earlier_receipt_that_ran_past_a_special_stop_has_its_tokens_proved(scripted):
    receipt = json.loads(scripted.generate([BOS], return_receipt=True).receipt)
    receipt["parameters"]["stop"] = ["<|end|>"]
    audit = scripted.replay(receipt)
    assert audit.proved_tokens == len(receipt["token_ids"])
    assert "before a correction, by which a stop string may name a special token" in audit.finding


def test_only_allowed_tokens_are_picked_and_no_bad_word_is_finished(speculative, plain):
    asked = {"seed": 1, "max_tokens": 80, "temperature": 5, "allowed_token_ids": letters("ab c")}
    free = plain.generate("Hi", **asked)
    assert set(free.text) == set("ab c")
    assert all(word in free.text for word in ("ab", "ba"))
    reply, version = proved(plain, "Hi", bad_words=["ab", " c"], **asked)
    assert (set(reply.text), version) == (set("ab "), 2)
    assert "ab" not in reply.text
    assert "ba" in reply.text
    drafted = speculative.generate("Hi", bad_words=["ab", " c"], return_receipt=True, **asked)
    assert bits(drafted) == bits(reply)


def test_a_grammar_in_either_syntax(plain):
    for grammar in ('root ::= pair+\npair ::= "(" [0-9] ")"', 'start: ("(" /[0-9]/ ")")+'):
        reply, version = proved(plain, "Hi", grammar=grammar, max_tokens=9, min_tokens=9, seed=1)
        assert (reply.text[::3], reply.text[1::3].isdigit(), version) == ("(((", True, 2)


def test_prompt_logprobs_are_those_of_echo_and_have_a_number_of_their_own(plain):
    asked = {"seed": 1, "max_tokens": 3}
    echoed = plain.generate("Hello world", echo=True, logprobs=100, **asked)
    assert {len(it.top) for it in (*echoed.logprobs, *echoed.prompt_logprobs)} == {100}

    def tops(entries, count):
        return [(it.token_id, it.logprob, it.top[:count]) for it in entries]

    for of_prompt, of_reply in [(2, None), (0, 5), (5, 1)]:
        reply = plain.generate("Hello world", prompt_logprobs=of_prompt, logprobs=of_reply, **asked)
        assert (reply.prompt_text, reply.prompt_token_ids) == ("", echoed.prompt_token_ids)
        assert tops(reply.prompt_logprobs, None) == tops(echoed.prompt_logprobs, of_prompt)
        assert tops(reply.logprobs, None) == (tops(echoed.logprobs, of_reply) if of_reply else [])


def test_how_a_prompt_becomes_tokens(plain):
    def seen(prompt, **parameters):
        asked = {"max_tokens": 1, "return_token_ids": True, **parameters}
        return list(plain.generate(prompt, **asked).prompt_token_ids)

    assert seen("Hello world") == [BOS, *ids("Hello world")]
    assert seen("Hello world", add_special_tokens=False) == ids("Hello world")
    assert seen(CHAT, truncate_prompt_tokens=3) == seen(CHAT)[-3:]
    assert seen("Hello", truncate_prompt_tokens=99) == seen("Hello")
    long = "x" * 9000 + "y"
    assert seen(long, truncate_prompt_tokens=-1, max_tokens=12) == letters(long[-500:])


@pytest.mark.parametrize(
    ("parameters", "problem"),
    [
        ({"allowed_token_ids": []}, "allowed_token_ids: must not be empty"),
        ({"allowed_token_ids": [10**6]}, "allowed_token_ids: must be token ids"),
        ({"allowed_token_ids": [EOS], "regex": "a"}, "allowed_token_ids: .*no token fits"),
        ({"bad_words": [" "]}, "bad_words: must be 1 to"),
        ({"bad_words": ["a"] * 1025}, "bad_words: must be at most 1024"),
        ({"bad_words": ["x" * 200] * 50}, "bad_words: must be at most 16384 tokens"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens: must be positive"),
        ({"prompt_logprobs": 129}, "prompt_logprobs: must be from 0 to 128"),
        ({"grammar": "root ::= ("}, "grammar: is neither"),
        ({"grammar": "start: missing"}, "grammar: .*missing"),
        ({"seed_scope": "world"}, "seed_scope: must be one of"),
    ],
)
def test_refusals(plain, parameters, problem):
    with pytest.raises(InvalidRequestError, match=f"^{problem}"):
        plain.generate("Hi", max_tokens=2, **parameters)


def test_prompts_of_one_length_share_noise_unless_the_seeds_scope_is_the_prompt(plain):
    prompts = [[BOS, 50 + index] for index in range(8)]
    asked = {"seed": 3, "max_tokens": 4, "temperature": 1e6, "logprobs": 0}
    assert len({reply.token_ids for reply in plain.generate_many(prompts, **asked)}) == 1
    replies = plain.generate_many(prompts, seed_scope="prompt", **asked)
    assert len({reply.token_ids for reply in replies}) == 8

    for prompt, reply in zip(prompts, replies, strict=True):
        data = (3).to_bytes(8, "little") + b"".join(it.to_bytes(4, "little") for it in prompt)
        assert reply.seed == int(hashlib.sha256(data).hexdigest()[:16], 16) >> 11
        assert plain.generate(prompt, **asked | {"seed": reply.seed}).logprobs == reply.logprobs

    reply, version = proved(plain, prompts[0], seed_scope="prompt", **asked)
    assert (reply.seed, version) == (replies[0].seed, 2)
    receipt = json.loads(reply.receipt)
    with pytest.raises(InvalidRequestError, match="receipt_version: is 1, but it has fields of 2"):
        plain.replay(receipt | {"receipt_version": 1})
    receipt["parameters"]["request_seed"] = 4
    with pytest.raises(InvalidRequestError, match="request_seed: does not give the seed"):
        plain.replay(receipt)


def test_flags_set_defaults_and_join_the_fingerprint(services, tmp_path):
    model = models.save(models.without_eos(models.llama()), tmp_path)
    config = {"eos_token_id": EOS, "temperature": 0.5, "top_k": 7, "max_new_tokens": 9}
    Path(model, "generation_config.json").write_text(json.dumps(config))
    verifier = services.verifier(model)

    def client(**settings):
        replies = {"replies": ReplySettings(**settings)}
        return services.gateway(model, verifier, settings=replies).client

    usual, clamping = client(), client(clamps_max_tokens=True)
    flagged = client(uses_generation_config=True, logprobs_mode="sampled", seed_scope="prompt")
    asked = {"seed": 1, "logprobs": 1, "return_receipt": True}
    spelt = {"temperature": 0.5, "top_k": 7, "max_tokens": 9, "logprobs_mode": "sampled"}
    reply = usual.generate("Hi", seed_scope="prompt", **spelt, **asked)
    assert flagged.generate("Hi", **asked).logprobs == reply.logprobs
    assert flagged.replay(reply.receipt).proved
    back = {"temperature": 1, "top_k": 0, "max_tokens": 20, "logprobs_mode": "raw"}
    overridden = flagged.generate("Hi", seed_scope="request", **back, **asked)
    assert overridden.logprobs == usual.generate("Hi", max_tokens=20, **asked).logprobs
    added = flagged.model().fingerprint_parts.keys() - usual.model().fingerprint_parts.keys()
    assert added == {"sampling_defaults", "logprobs_mode", "seed_scope"}

    assert clamping.model() == usual.model()
    assert clamping.generate([5] * 500, max_tokens=65535).usage.completion_tokens == 12
    with pytest.raises(InvalidRequestError, match="65535 is too many"):
        usual.generate([5] * 500, max_tokens=65535)

    Path(model, "generation_config.json").write_text(json.dumps(config | {"top_p": 7}))
    with pytest.raises(StartupError, match=r"top_p in generation_config\.json must be from 0 to 1"):
        client(uses_generation_config=True)
