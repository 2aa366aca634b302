"""Structured output. The model is random, so whatever is well formed is the masks' doing."""

import json
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import jsonschema
import pytest
from llguidance import LLMatcher, LLParserLimits

from seedspec import Completion, InvalidRequestError
from seedspec.model import grammar
from tests.support import models, tokenizers
from tests.support.grammars import FEW_WORDS, SENTENCES
from tests.support.services import ask, bits, crowd, draft_counts, together, wait_until
from tests.support.tokenizers import EOS, ids

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["the", "世界", None]}, "maxItems": 4},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}


def requests(count=8, **parameters):
    return [ask("Hello", seed=seed, max_tokens=200, **parameters) for seed in range(count)]


def check_schema_replies(client, plain):
    replies = together(client, requests(json_schema=SCHEMA))
    assert list(map(bits, replies)) == [bits(r.send(plain)) for r in requests(json_schema=SCHEMA)]
    for reply in replies:
        assert reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply.text), SCHEMA)
        assert list(json.loads(reply.text)) == ["name", "age", "tags"]
    assert len({reply.text for reply in replies}) > len(replies) / 2
    return draft_counts(replies)


def test_a_schema_under_speculation(speculative, plain):
    accepted, rejected = check_schema_replies(speculative, plain)
    assert accepted > rejected > 0


def test_a_schema_while_the_drafter_proposes_illegal_tokens(services, target, draft, plain):
    drafter = services.drafter(draft)
    drafter.engine.cache._grammars = Unconstrained(drafter.engine.cache._grammars)
    client = services.gateway(target, services.verifier(target), drafter).client
    accepted, rejected = check_schema_replies(client, plain)
    assert rejected > 4 * accepted > 0


class Unconstrained:
    """Makes a drafter blind to its request's grammar."""

    def __init__(self, compiler):
        self.compile = lambda _: compiler.compile("start: /(?s:.*)/")


def test_whitespace_cannot_go_on(speculative):
    longing = dict.fromkeys([token for space in " \n\t\r" for token in ids(space)], 100)
    schema = {"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 2}
    loosened = {**schema, "x-guidance": {"whitespace_flexible": True}}
    reply = speculative.generate("Hello", json_schema=loosened, logit_bias=longing)
    assert (reply.text, reply.finish_reason) == ("[null, null]", "stop")


def test_json_object_is_an_object_if_it_stops(speculative):
    closing = {ids(mark)[0]: 9 for mark in '"}'}
    replies = together(speculative, requests(16, json_object=True, logit_bias=closing))
    stopped = [json.loads(reply.text) for reply in replies if reply.finish_reason == "stop"]
    assert all(isinstance(value, dict) for value in stopped)
    assert any(stopped)


@pytest.mark.parametrize(
    "regex", [r"\d{3}/[a-f]{2}\n", r"^(yes|no)$", r"[世界🙂]{2,5}", r'"\\', ""]
)
def test_a_regex(speculative, regex):
    for reply in together(speculative, requests(regex=regex)):
        assert reply.finish_reason == "stop"
        assert re.fullmatch(regex, reply.text, re.ASCII)


def test_a_choice_is_taken_literally(speculative):
    choice = ["a.*", 'b" | "c', "\\n\n\0\x7f", "🙂", "", "<s>"]
    replies = speculative.generate_many(["Hello"], n=64, seed=0, temperature=20, choice=choice)
    assert {reply.text for reply in replies} == set(choice)


def test_thousands_of_choices(speculative):
    labels = [f"label {number}" for number in range(5000)]
    assert speculative.generate("Hello", choice=labels).text in labels


def test_many_replies_with_a_long_grammar_fail_no_call(speculative):
    """Sent in one round, their setups would be more than gRPC allows."""
    schema = {"enum": [1, 2], "description": "東" * 87_000}
    bias = dict.fromkeys(range(3, tokenizers.VOCAB_SIZE), 0.5)
    replies = speculative.generate_many([[3], [4]], n=128, json_schema=schema, logit_bias=bias)
    assert {reply.text for reply in replies} <= {"1", "2"}


def test_a_rejected_draft_leaves_no_mask_behind(services, tmp_path):
    tokenizer = tokenizers.byte_level(["1,", "],"])
    target, draft = (
        models.scripted(tmp_path / name, [*map(tokenizer.token_to_id, pieces)], tokenizer=tokenizer)
        for name, pieces in {"a": [*'{"a":[', "1,", *"2]}"], "b": '{"a":[],"b":1}'}.items()
    )
    verifier, drafter = services.verifier(target), services.drafter(draft)
    client = services.gateway(target, verifier, drafter, num_draft_tokens=6).client
    assert client.generate([3], temperature=0, json_object=True).text == '{"a":[1,2]}'


def test_a_verifier_is_lost_in_the_middle_of_a_dear_string(services, tmp_path):
    model = models.scripted(tmp_path, ids(SENTENCES))
    first, drafter = services.verifier(model), services.drafter(model)
    front = services.gateway(model, first, drafter, num_draft_tokens=2)
    client = front.client
    request = ask([3], seed=0, temperature=0, max_tokens=100, json_schema=FEW_WORDS)
    extend, is_lost = first.engine.extend, threading.Event()

    def until_24_tokens(steps, **options):
        if any(len(sequence.tokens) > 24 for sequence, _ in steps):
            is_lost.wait(60)
        return extend(steps, **options)

    first.engine.extend = until_24_tokens
    pieces, received = client.stream(request.prompt, **request.parameters), []
    while sum(len(piece.token_ids) for piece in received) < 22:
        received.append(next(pieces))
    with ThreadPoolExecutor() as pool:
        stopping = pool.submit(first.stop)
        wait_until(lambda: not front.gateway.lanes[0].verifier.info)
        is_lost.set()
        stopping.result()
    services.verifier(model, port=first.port)
    reply = Completion.join([*received, *pieces])
    assert reply.text == SENTENCES
    assert bits(request.send(client)) == bits(reply)


def test_a_sentencepiece_tokenizer(services, tmp_path):
    tokenizer = tokenizers.sentencepiece()
    model = models.llama(vocab_size=tokenizer.get_vocab_size())
    name = models.save(model, tmp_path, tokenizer=tokenizer)
    for reply in together(services.serve(name, name).client, requests(json_schema=SCHEMA)):
        jsonschema.validate(json.loads(reply.text), SCHEMA)


def test_min_tokens_holds_until_the_grammar_is_spent(speculative):
    eager = {"logit_bias": {EOS: 100}, "regex": "a{1,6}"}
    assert speculative.generate("Hello", min_tokens=4, **eager).text == "aaaa"
    assert speculative.generate("Hello", min_tokens=20, **eager).text == "aaaaaa"


def ref_chain(length):
    links = {f"{n:x}": {"items": {"$ref": f"#/d/{n + 1:x}"}} for n in range(length)}
    return {"$ref": "#/d/0", "d": {**links, f"{length:x}": {}}}


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema: .*uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema: .*Unsat"),
        ({"json_schema": {"$ref": "#"}}, "json_schema: no text fits it"),
        ({"json_schema": {"const": "x" * 300_000}}, "json_schema: its grammar has"),
        ({"regex": "a(?=b)"}, "regex: look-around"),
        ({"regex": "(?x)a\nb"}, "regex: cannot span lines"),
        ({"regex": "a", "choice": ["a"]}, "choice: cannot be combined with regex"),
        ({"json_object": True, "stop": "}"}, "stop: cannot be combined"),
        ({"json_object": True, "stop_token_ids": [9]}, "stop_token_ids: cannot be combined"),
        ({"json_object": True, "ignore_eos": True}, "ignore_eos: cannot be combined"),
    ],
)
def test_what_cannot_be_enforced_is_refused(speculative, parameters, message):
    with pytest.raises(InvalidRequestError, match=message):
        speculative.generate("Hello", **parameters)


def test_a_long_chain_of_references_does_not_overflow_the_stack(speculative):
    """On a thread with the usual stack, the first of these ends the process."""
    assert speculative.generate("Hello", json_schema=ref_chain(4000), max_tokens=5).token_ids
    longest = ref_chain(6500)
    assert 0.9 < len(json.dumps(longest)) / grammar.MAX_GRAMMAR_BYTES < 1
    with pytest.raises(InvalidRequestError, match="schema too large"):
        speculative.generate("Hello", json_schema=longest)


def test_a_grammar_that_leads_nowhere_fails_its_own_request(speculative):
    schema = {"type": "array", "prefixItems": [{"const": 1}, {"$ref": "#/x"}], "minItems": 2}
    with pytest.raises(InvalidRequestError, match=r"json_schema: after \d tokens, no text fits"):
        speculative.generate("Hello", json_schema={**schema, "x": {"$ref": "#/x"}})


def test_a_helper_that_dies_is_not_the_grammars_fault(services, target):
    front = services.serve(target)
    checker = front.gateway._grammars._quick
    start = checker._start_helper

    def start_one_that_dies():
        helper, checker._start_helper = start(), start
        helper.kill()
        return helper

    checker._start_helper = start_one_that_dies
    assert front.client.generate("Hello", regex="after").text == "after"


def test_a_grammar_that_would_compile_for_hours_is_refused_and_stalls_nothing(speculative, plain):
    with ThreadPoolExecutor() as pool:
        hopeless = pool.submit(speculative.generate, "Hello", regex="a?" * 100_000)
        for other in (ask("Hello", seed=1, max_tokens=50), ask("Hello", seed=1, regex="new{3}")):
            assert bits(other.send(speculative)) == bits(other.send(plain))
        assert not hopeless.done()
        with pytest.raises(InvalidRequestError, match="regex: it is too complex to compile in 5"):
            hopeless.result()
    assert speculative.generate("Hello", regex="after").text == "after"


@pytest.mark.parametrize("slow", ["verifier", "drafter"])
def test_a_worker_that_is_compiling_stalls_no_other_stream(services, target, plain, slow):
    workers = {"verifier": services.verifier(target), "drafter": services.drafter(target)}
    client = services.gateway(target, **workers, prefill_chunk_tokens=4).client
    compiler = workers[slow].engine.cache._grammars
    started, finish, compile_now = threading.Event(), threading.Event(), compiler.new_matcher
    compiler.new_matcher = lambda source: (started.set(), finish.wait(60), compile_now(source))[2]

    constrained = ask([9] * 40, seed=1, json_schema=SCHEMA)
    other = ask("Hello world and the END", seed=1, max_tokens=50, timeout=30)
    with ThreadPoolExecutor() as pool:
        outcome = pool.submit(constrained.send, client)
        wait_until(started.is_set)
        assert bits(other.send(client)) == bits(other.send(plain))
        assert slow == "drafter" or not outcome.done()
        finish.set()
    assert bits(outcome.result()) == bits(constrained.send(plain))


@pytest.mark.parametrize("acceptance", ["coupled", "ratio"])
def test_dear_replies_take_turns_in_the_workers_and_cheap_ones_pass(
    services, target, draft, acceptance, monkeypatch
):
    monkeypatch.setattr("gateway.validation.grammar_check.TRIAL_CPU_SECONDS", 3600)
    verifier, drafter, held = services.verifier(target), services.drafter(draft), []
    front = services.gateway(target, verifier, drafter, acceptance=acceptance, max_grammar_bytes=1)
    dear = [ask("Hi", seed=seed, json_schema=FEW_WORDS, max_tokens=9) for seed in range(4)]
    cheap = [ask("Hi", seed=0, json_object=True, max_tokens=1), ask("Hi", seed=0, max_tokens=1)]
    alone = [bits(request.send(front.client)) for request in dear + cheap]
    wait_until(lambda: verifier.is_empty)
    step = verifier.engine.backend.step

    def counted(segments, **options):
        held.append(len(verifier.engine.cache))
        return step(segments, **options)

    verifier.engine.backend.step = counted
    assert list(map(bits, crowd(front, dear + cheap))) == alone
    assert max(held) == 1 + len(cheap)


def test_a_grammar_outgrows_its_limits_at_the_same_token_with_drafts(
    speculative, plain, monkeypatch
):
    """The drafting matchers keep the usual limits, as if rejected drafts had done their work."""
    begin = grammar.GrammarCursor.__init__

    def with_ample_fuel_for_drafts(cursor, compiler, source):
        begin(cursor, compiler, source)
        ample = LLMatcher(compiler._tokenizer, grammar._OPTIONS + source)
        cursor._drafting = grammar.Matcher(ample, tokenizers.VOCAB_SIZE)

    monkeypatch.setattr(grammar.GrammarCursor, "__init__", with_ample_fuel_for_drafts)
    limits = LLParserLimits(step_lexer_fuel=2000, verbose_errors=False)
    monkeypatch.setattr(grammar, "_LIMITS", limits)
    likely = dict.fromkeys([*ids("a"), *ids("b"), *ids(" "), *ids(" the"), *ids("and")], 20)
    parameters = {"regex": "([a-z]+ ?){1,60}", "logit_bias": likely, "max_tokens": 30}

    def error(client, seed):
        with pytest.raises(InvalidRequestError, match=r"after \d+ tokens.*too many") as failure:
            client.generate("Hello", seed=seed, **parameters)
        return str(failure.value)

    for seed in range(4):
        assert error(speculative, seed) == error(plain, seed)


def test_a_check_ends_when_its_http_client_leaves(front):
    body = json.dumps({"prompt": "Hello", "guided_regex": "a?" * 100_001})
    slow = front.gateway._grammars._slow
    with closing(HTTPConnection(front.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/completions", body)
        wait_until(lambda: slow._busy)
        (helper,) = slow._busy.values()
    wait_until(lambda: not slow._busy and helper.returncode == -signal.SIGKILL)
