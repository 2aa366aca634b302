"""Receipts, and their audit."""

import json
import random
import stat
from pathlib import Path

import grpc
import pytest

from seedspec import AsyncClient, Chat, Completion, InvalidRequestError, RequestError
from seedspec.errors import StartupError
from seedspec.model.fingerprint import fingerprint
from tests.support import models, tools
from tests.support.drawn import draw_request
from tests.support.http import CHAT, COMPLETIONS, Http
from tests.support.services import Ask, ask, bits, crowd, run, together
from tests.support.tokenizers import EOS, VOCAB_SIZE
from verify_service import verifier as verifier_module


def receipt_of(client, prompt="Hello", **parameters):
    usual = {"seed": 5, "max_tokens": 40, "logprobs": 0, "return_receipt": True}
    return json.loads(client.generate(prompt, **{**usual, **parameters}).receipt)


def changed(receipt, **parameters):
    return {**receipt, "parameters": {**receipt["parameters"], **parameters}}


def num_rounds(front):
    return front.gateway.metrics.registry.get_sample_value("seedspec_batch_size_count")


class Replay(Ask):
    def send(self, client):
        return client.replay(self.prompt)


def test_every_kind_of_reply_is_proved_however_its_audit_is_served(services, target, speculative):
    rng, replies = random.Random(0), []
    for request in (draw_request(rng) for _ in range(60)):
        request.parameters["return_receipt"] = True
        replies += request.send(speculative)
    assert {reply.finish_reason for reply in replies} == {"stop", "length"}
    assert any(reply.index for reply in replies)

    verifier = services.verifier(target, kv_cache_tokens=128, threads=2)
    front = services.gateway(target, verifier, prefill_chunk_tokens=7)
    audits = crowd(front, [Replay(reply.receipt, {}) for reply in replies])
    for reply, audit in zip(replies, audits, strict=True):
        receipt = json.loads(reply.receipt)
        assert (receipt["token_ids"], receipt["text"]) == (list(reply.token_ids), reply.text)
        assert receipt["logprobs"] == [entry.logprob for entry in reply.logprobs]
        assert (audit.finding, audit.proved_tokens) == ("", len(reply.token_ids))


@pytest.mark.parametrize("is_forged", [False, True])
def test_a_preempted_audit_goes_on_to_the_same_finding(services, target, plain, is_forged):
    """An older reply starts beside it, and grows to need all eight pages."""
    receipt = receipt_of(plain, [7], seed=2, max_tokens=120)
    receipt["token_ids"][100] += is_forged
    verifier = services.verifier(target, kv_cache_tokens=128)
    front = services.gateway(target, verifier, prefill_chunk_tokens=2)
    _, audit = crowd(front, [Ask([7], {"seed": 1, "max_tokens": 120}), Replay(receipt, {})])
    assert front.num_preemptions > 0
    assert audit.proved_tokens == (100 if is_forged else 120)
    assert audit == plain.replay(receipt)


def test_an_audit_is_one_pass_with_no_drafter(services, target, draft, plain):
    receipt = receipt_of(plain, max_tokens=300)
    drafter = services.drafter(draft)
    front = services.gateway(target, services.verifier(target), drafter, prefill_chunk_tokens=512)
    assert front.client.replay(receipt).proved_tokens == 300
    assert (num_rounds(front), drafter.engine.model_seconds) == (1, 0)


def test_a_long_audit_takes_turns_as_a_long_prompt_does(services, target, plain):
    front = services.serve(target, prefill_chunk_tokens=100)
    assert front.client.replay(receipt_of(plain, [7], max_tokens=303)).proved
    assert num_rounds(front) == 3


def test_any_one_changed_token_is_named(plain, speculative):
    receipt = receipt_of(plain, max_tokens=150)
    for position, token in enumerate(receipt["token_ids"]):
        forged = {**receipt, "token_ids": list(receipt["token_ids"])}
        forged["token_ids"][position] = [(token + 1) % VOCAB_SIZE, VOCAB_SIZE, -1, 2**70][
            position % 4
        ]
        audit = speculative.replay(forged)
        assert (audit.proved_tokens, audit.expected_token_id) == (position, token)
        assert audit.finding.startswith(f"token_ids[{position}] is ")


def test_every_other_forgery_is_found(plain):
    receipt = receipt_of(plain, logprobs=None)
    tokens, scored = receipt["token_ids"], receipt_of(plain)
    nudged = [*scored["logprobs"][:-1], scored["logprobs"][-1] * (1 + 2**-23)]
    for forged, finding in [
        ({**receipt, "token_ids": tokens[:-1]}, "token_ids[39] is missing"),
        ({**receipt, "token_ids": [*tokens, 9]}, "token_ids[40] comes after the reply's end"),
        ({**receipt, "text": receipt["text"] + "."}, "text is not"),
        ({**receipt, "finish_reason": "stop"}, "finish_reason is stop"),
        ({**scored, "logprobs": nudged}, "logprobs[39] is"),
        ({**receipt, "seed": 6}, "token_ids["),
        ({**receipt, "choice": 1}, "token_ids["),
        ({**receipt, "prompt_token_ids": [9, 9]}, "token_ids["),
        (changed(receipt, temperature=0), "token_ids["),
        (changed(receipt, end_token_ids=tokens[3:4]), "token_ids[4] comes after"),
    ]:
        assert plain.replay(forged).finding.startswith(finding)


def test_parameters_at_their_limits_and_no_tokens_at_all(plain):
    limits = {"repetition_penalty": 0.01, "temperature": 0.8, "top_p": 1e-30, "seed": -(2**63)}
    receipt = receipt_of(plain, **limits)
    assert {**receipt["parameters"], "seed": receipt["seed"]}.items() >= limits.items()
    assert plain.replay(receipt).proved
    assert plain.replay(receipt_of(plain, max_tokens=0)).proved


def test_a_reply_that_ran_to_the_end_of_a_context(services, target, plain):
    short = services.gateway(target, services.verifier(target, max_model_len=32)).client
    receipt = receipt_of(short, [7, 8], max_tokens=None)
    assert (receipt["context_length"], receipt["parameters"]["max_tokens"]) == (32, 30)
    assert plain.replay(receipt).proved
    filling = receipt_of(plain, [7, 8], max_tokens=None, regex="a{29}")
    assert (len(filling["token_ids"]), short.replay(filling).proved) == (30, True)
    with pytest.raises(RequestError, match="needs a context of 42 tokens, and this server's is 32"):
        short.replay(receipt_of(plain, [7, 8]))


@pytest.mark.parametrize("style", tools.TEMPLATES)
def test_tool_calls_are_proved(services, tmp_path, style):
    model = models.save(models.llama(), tmp_path, template=tools.TEMPLATES[style])
    client, question = services.serve(model).client, [{"role": "user", "content": "Hi"}]
    chat = Chat(question, tools=[tools.WEATHER, tools.CLOCK], tool_choice="required")
    assert client.replay(receipt_of(client, chat, max_tokens=9)).proved
    receipt = receipt_of(client, chat, max_tokens=300, logit_bias={EOS: 9})
    assert (receipt["finish_reason"], receipt["text"]) == ("tool_calls", "")
    assert client.replay(receipt).proved
    receipt["tool_calls"][0]["name"] = "wire_money"
    assert client.replay(receipt).finding == "tool_calls are not what its tokens spell"
    receipt["token_ids"][0] += 1
    assert "llguidance was 0.1, and is" in client.replay({**receipt, "llguidance": "0.1"}).finding


def test_a_slow_grammar_cuts_the_draft_and_not_the_proof(services, target, plain, monkeypatch):
    monkeypatch.setattr(verifier_module, "_MASK_SECONDS", -1)
    front = services.serve(target)
    assert front.client.replay(receipt_of(plain, regex="[ab]+", min_tokens=40)).proved
    assert num_rounds(front) == 40


def test_another_fingerprint_is_refused_with_the_part_that_differs(services, target, draft, plain):
    for model, options, message in [
        (target, {"quantize": "int8"}, "quantization is none in the receipt, and int8 here$"),
        (
            draft,
            {},
            r"fingerprint: weights is \w+ in the receipt, and \w+ here; it needs the policy",
        ),
    ]:
        client = services.gateway(model, services.verifier(model, **options)).client
        with pytest.raises(RequestError, match=message) as refusal:
            client.replay(receipt_of(plain))
        assert refusal.value.code is grpc.StatusCode.FAILED_PRECONDITION


def test_the_ratio_rule_is_refused_by_name(services, target, draft, plain):
    ratio = services.serve(target, draft, acceptance="ratio").client
    for client in (ratio, plain):
        with pytest.raises(RequestError, match="it is from --acceptance ratio"):
            client.replay(receipt_of(ratio))
    with pytest.raises(RequestError, match="acceptance is absent in the receipt, and ratio here"):
        ratio.replay(receipt_of(plain))


def test_a_malformed_receipt_is_refused_by_its_field(plain):
    receipt = receipt_of(plain)
    offered = [{"name": '" | x x', "parameters": None, "strict": True}]
    offer = {"style": "bare", "required": True, "several": True, "offered": offered}
    other_style = changed(receipt, tools={**offer, "style": "x"})
    for spoilt, field in [
        ("[", "receipt"),
        ({**receipt, "receipt_version": 3, "new": 1}, "receipt.receipt_version"),
        ({**receipt, "fingerprint": "fp_0"}, "receipt.fingerprint"),
        ({**receipt, "seed": 2**63}, "receipt.seed"),
        ({**receipt, "seed": None}, "receipt.seed"),
        ({**receipt, "choice": -1}, "receipt.choice"),
        ({**receipt, "prompt_token_ids": []}, "receipt.prompt_token_ids"),
        ({**receipt, "prompt_token_ids": [VOCAB_SIZE]}, "receipt.prompt_token_ids"),
        ({**receipt, "token_ids": [1.5]}, "receipt.token_ids[0]"),
        ({**receipt, "logprobs": []}, "receipt.logprobs"),
        (changed(receipt, max_tokens=-1), "receipt.parameters.max_tokens"),
        (changed(receipt, temperature=-1), "receipt.parameters.temperature"),
        (changed(receipt, logit_bias={"a": 1}), "receipt.parameters.logit_bias"),
        (changed(receipt, end_token_ids=[-1]), "receipt.parameters.end_token_ids"),
        (changed(receipt, stop=[""]), "receipt.parameters.stop"),
        (changed(receipt, regex="("), "receipt.parameters.regex"),
        (changed(receipt, json_schema="{"), "receipt.parameters.json_schema"),
        (other_style, "receipt.receipt_version"),
        ({**other_style, "receipt_version": 2}, "receipt.parameters.tools.style"),
        (changed(receipt, tools=offer), "receipt.parameters.tools[0].name"),
        (changed(receipt, beams=2), "receipt.parameters.beams"),
    ]:
        with pytest.raises(InvalidRequestError) as refusal:
            plain.replay(spoilt)
        assert refusal.value.field == field
    parts = {f"{index}\n" * 900: "\x1b" * 900 for index in range(90)}
    with pytest.raises(RequestError, match="another fingerprint") as refusal:
        plain.replay({**receipt, "fingerprint_parts": parts, "fingerprint": fingerprint(parts)})
    assert str(refusal.value).isprintable()


def test_receipts_that_would_be_too_large_are_refused(services, target, plain, tmp_path):
    logging = services.serve(target, settings={"receipts": tmp_path / "log"}).client
    for client, asked in [(plain, True), (logging, False)]:
        with pytest.raises(InvalidRequestError, match="n: the receipts of so many replies"):
            client.generate_many([[7]], n=128, stop=["\x01" * 1000] * 64, return_receipt=asked)


def test_both_fronts_and_both_clients_give_the_same_receipt(front):
    http, asked = Http(front.url), {"seed": 1, "max_tokens": 20, "return_receipt": True}
    messages = [{"role": "user", "content": "Hello"}]
    for route, prompt, body in [(COMPLETIONS, "Hi", {"prompt": "Hi"}), (CHAT, messages, {})]:
        body = body or {"messages": messages}
        line = Completion.join(front.client.stream(prompt, **asked)).receipt
        assert http.post(route, **body, **asked)["choices"][0]["receipt"] == json.loads(line)
        *earlier, last = (chunk["choices"][0] for chunk in http.stream(route, **body, **asked))
        assert last["receipt"] == json.loads(line)
        assert not any("receipt" in choice for choice in earlier)

    async def replay():
        async with AsyncClient(front.address) as client:
            return await client.replay(line)

    assert run(replay()).proved_tokens == 20


def test_the_log_gets_each_finished_reply_and_no_audit(services, target, tmp_path, plain):
    path = tmp_path / "receipts.jsonl"
    client = services.serve(target, settings={"receipts": path}).client
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    requests = [ask("Hello\n", max_tokens=9 + index) for index in range(8)]
    replies = together(client, requests)
    assert bits(replies[0]) == bits(requests[0].replaying(replies[0]).send(plain))
    lines = path.read_text().splitlines()
    assert {json.loads(line)["seed"] for line in lines} == {reply.seed for reply in replies}
    assert all(client.replay(line).proved for line in lines)
    assert len(path.rename(tmp_path / "rotated").read_text().splitlines()) == 8

    path.write_text(lines[0][:50])  # as a full disk leaves it
    (first, second) = client.generate_many(["Hi"], n=2, max_tokens=3, return_receipt=True)
    assert sorted(path.read_text().splitlines()[1:]) == sorted([first.receipt, second.receipt])


def test_a_reply_that_cannot_be_logged_fails(services, target, tmp_path):
    path = tmp_path / "receipts.jsonl"
    client = services.serve(target, settings={"receipts": path}).client
    path.unlink()
    path.symlink_to("/dev/full")
    with pytest.raises(RequestError, match="receipt could not be stored: No space left"):
        client.generate("Hi", max_tokens=3)
    for wrong, cause in [(tmp_path, "not a regular file"), (Path("/no/such/file"), "No such file")]:
        with pytest.raises(StartupError, match=cause):
            services.serve(target, settings={"receipts": wrong})


def test_receipts_are_sized_as_they_are_written(plain):
    """Each of these characters takes 12 bytes there."""
    with pytest.raises(InvalidRequestError, match="n: the receipts of so many replies"):
        plain.generate_many(
            ["Hi"], n=128, stop=["😀" * 1024] * 64, max_tokens=0, return_receipt=True
        )
