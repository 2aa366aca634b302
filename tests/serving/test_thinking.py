"""Thinking models through the services. tests/gateway/test_reader.py cuts replies at any byte."""

import json
import logging
import re
from dataclasses import replace

import jsonschema
import pytest

from seedspec import Chat, Completion, InvalidRequestError, RequestError
from tests.support import models, thinking, tokenizers
from tests.support.combinations import case
from tests.support.services import Services, ask, bits, draft_counts, together
from tests.support.thinking import CHANNELS_TEMPLATE, PARSED
from tests.support.tokenizers import EOS, ids
from tests.support.tools import CLOCK, WEATHER

CHAT = Chat([{"role": "user", "content": "Hi"}])
WITH_TOOLS = replace(CHAT, tools=[WEATHER, CLOCK])
TOKENIZER = thinking.tokenizer("<think>", "</think>")


def call_for(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def cities(reply):
    return [json.loads(call.arguments)["city"] for call in reply.tool_calls]


@pytest.fixture
def saying(services, tmp_path):
    """A model that wants to give the reply, and is its own drafter. It has a gateway with the
    parser, and one without.
    """

    def start(chat, reply, template=None, tokenizer=TOKENIZER):
        model = thinking.saying(tmp_path, chat, reply, template or thinking.template(), tokenizer)
        workers = services.verifier(model), services.drafter(model)
        return [services.gateway(model, *workers, settings=it).client for it in (PARSED, None)]

    return start


def test_a_call_within_the_thinking_is_no_call(saying):
    thought = f"<think>\n{call_for('Rome')}\n</think>"
    parsed, unparsed = saying(WITH_TOOLS, f"{thought}\n\n{call_for('Paris')}")
    for several in (True, False):
        chat = replace(WITH_TOOLS, parallel_tool_calls=several)
        for client, said in [(parsed, (call_for("Rome"), "")), (unparsed, ("", thought))]:
            reply = client.generate(chat, return_receipt=True)
            assert (cities(reply), reply.finish_reason) == (["Paris"], "tool_calls")
            assert (reply.reasoning_content, reply.text) == said
            assert client.replay(reply.receipt).proved
            version = json.loads(reply.receipt)["receipt_version"]
            assert version == (1 if client is unparsed and several else 2)


def test_an_earlier_receipt_with_a_call_from_the_thinking_has_its_tokens_proved(saying):
    """Its grammar ended the reply with the call that the model was only considering."""
    _, client = saying(WITH_TOOLS, f"<think>\n{call_for('Rome')} or not")
    single = replace(WITH_TOOLS, parallel_tool_calls=False)
    receipt = json.loads(client.generate(single, return_receipt=True).receipt)
    del receipt["parameters"]["thinking"]
    receipt |= {
        "receipt_version": 1,
        "token_ids": [*ids(f"<think>\n{call_for('Rome')}", TOKENIZER), EOS],
        "tool_calls": [{"name": "weather", "arguments": '{"city": "Rome"}'}],
        "text": "<think>",
        "finish_reason": "tool_calls",
    }
    audit = client.replay(receipt)
    assert audit.proved_tokens == len(receipt["token_ids"])
    assert "before a correction, by which a call within the thinking is text" in audit.finding


@pytest.mark.parametrize("special", [False, True])
def test_a_reply_that_cannot_close_the_prompts_thinking_has_its_calls_read(saying, special):
    """Without the parser, a forced call is the whole reply, and grammars mask special markers."""
    tokenizer = thinking.tokenizer("<think>", "</think>", special=special)
    said = call_for("Oslo").replace('"}}', '", "days": 2}}')
    _, client = saying(WITH_TOOLS, said, thinking.template(opens=True), tokenizer)
    for fields, parameters in [
        ({"tool_choice": "required"}, {}),
        ({"tool_choice": WEATHER}, {}),
        ({}, {"json_object": True}),
        *[({"parallel_tool_calls": False}, {})] * special,
    ]:
        reply = client.generate(replace(WITH_TOOLS, **fields), return_receipt=True, **parameters)
        assert (reply.text, cities(reply), reply.finish_reason) == ("", ["Oslo"], "tool_calls")
        assert json.loads(reply.receipt)["receipt_version"] == 1
        assert client.replay(reply.receipt).proved


def test_a_receipt_proves_where_a_stop_string_hides_an_opener_in_the_thinking(saying):
    _, client = saying(WITH_TOOLS, "<think>Use <tool_call> tags</think>")
    single = replace(WITH_TOOLS, parallel_tool_calls=False)
    reply = client.generate(single, stop="<tool_call> t", return_receipt=True)
    assert reply.text == "<think>Use "
    assert client.replay(reply.receipt).proved


def test_the_correction_is_named_where_a_call_was_considered_and_then_made(saying):
    call = call_for("Rome")
    _, client = saying(WITH_TOOLS, f"<think>{call}</think>{call}")
    receipt = json.loads(client.generate(WITH_TOOLS, return_receipt=True).receipt)
    earlier = receipt | {"tool_calls": receipt["tool_calls"] * 2, "text": "<think></think>"}
    assert "by which a call within the thinking is text" in client.replay(earlier).finding


def test_a_receipt_cannot_make_a_call_of_one_in_the_thinking(saying):
    parsed, unparsed = saying(WITH_TOOLS, f"<think>{call_for('Rome')}</think>No")
    for client, change in [
        (parsed, {"style": "kimi"}),
        (unparsed, {"phase": "after"}),
        (unparsed, {"phase": "after", "parsed": True}),
    ]:
        receipt = json.loads(client.generate(WITH_TOOLS, return_receipt=True).receipt)
        honest = {"style": "think", "phase": "before", "parsed": client is parsed, "budget": None}
        receipt["parameters"]["thinking"] = honest | change
        receipt |= {
            "receipt_version": 2,
            "reasoning_content": "",
            "text": "<think></think>No",
            "tool_calls": [{"name": "weather", "arguments": '{"city": "Rome"}'}],
            "finish_reason": "tool_calls",
        }
        with pytest.raises(InvalidRequestError, match=r"receipt\.parameters\.thinking: "):
            client.replay(receipt)


def test_a_stop_string_applies_to_the_answer(saying):
    parsed, unparsed = saying(CHAT, "<think>\nthe END\n</think>\n\nHello END world")
    pieces = list(parsed.stream(CHAT, stop="END", seed=1))
    reply = parsed.generate(CHAT, stop="END", seed=1)
    assert (reply.reasoning_content, reply.text, reply.stop_string) == ("the END", "Hello ", "END")
    assert reply.usage.reasoning_tokens == len(ids("\nthe END\n"))
    assert bits(Completion.join(pieces)) == bits(reply)
    assert pieces[1].reasoning_content
    assert unparsed.generate(CHAT, stop="END").text == "<think>\nthe "
    assert parsed.model().fingerprint_parts["reasoning_parser"] == "auto"
    assert "reasoning_parser" not in unparsed.model().fingerprint_parts


@pytest.mark.parametrize("opens", [False, True])
def test_it_thinks_and_then_complies(saying, opens):
    said = "<think>" * (not opens) + 'So {\n</think>\n\n{"a": 1}'
    parsed, unparsed = saying(CHAT, said, thinking.template(opens=opens))
    reply = parsed.generate(CHAT, json_object=True)
    assert (reply.reasoning_content, reply.text) == ("So {", '{"a": 1}')
    assert unparsed.generate(CHAT, json_object=True, max_tokens=1).text == "{"


def test_effort_and_template_variables_reach_the_template(saying):
    parsed, unparsed = saying(CHAT, "Hello")

    def ending(client, **fields):
        reply = client.generate(replace(CHAT, **fields), echo=True, max_tokens=0)
        return reply.prompt_text.rpartition(":")[2]

    off = {"enable_thinking": False}
    assert ending(parsed, reasoning_effort="high") == ""
    assert ending(parsed, reasoning_effort="none") == "<think></think>"
    assert ending(unparsed, chat_template_kwargs=off) == "<think></think>"
    assert ending(unparsed, reasoning_effort="none") == ""
    for client, chat, parameters, problem in [
        (unparsed, replace(CHAT, reasoning_effort="low"), {}, "reasoning_effort: needs a server"),
        (parsed, replace(CHAT, reasoning_effort="lots"), {}, "reasoning_effort: must be one of"),
        (unparsed, CHAT, {"thinking_token_budget": 3}, "budget: needs .* --reasoning-parser auto"),
        (parsed, "text", {"thinking_token_budget": 3}, "budget: applies only to a chat"),
        (parsed, CHAT, {"thinking_token_budget": -2}, "budget: must be at least 0"),
    ]:
        with pytest.raises(InvalidRequestError, match=problem):
            client.generate(chat, **parameters)


def test_the_server_says_when_a_template_thinks_and_the_parser_is_off(saying, caplog):
    with caplog.at_level(logging.WARNING):
        saying(CHAT, "Hello")
    assert sum("--reasoning-parser auto" in message for message in caplog.messages) == 1


def test_channels_are_thinking_and_calls(saying):
    said = (
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}'
    )
    parsed, _ = saying(WITH_TOOLS, said, CHANNELS_TEMPLATE, thinking.channels_tokenizer())
    reply = parsed.generate(WITH_TOOLS, return_receipt=True)
    assert (reply.reasoning_content, reply.text, cities(reply)) == ("Hm", "", ["Oslo"])
    assert (reply.finish_reason, reply.usage.reasoning_tokens) == ("tool_calls", 2)
    assert parsed.replay(reply.receipt).proved
    hard = parsed.generate(replace(CHAT, reasoning_effort="high"), echo=True, max_tokens=0)
    assert hard.prompt_text.startswith("high;")


# The template, the tokenizer, and what makes a random model likely to think.
KINDS = {
    "tokens": (thinking.template(), TOKENIZER, "<think>"),
    "letters": (thinking.template(opens=True), tokenizers.TOKENIZER, ""),
    "special": (
        thinking.template("[THINK]", "[/THINK]", opens=True),
        thinking.tokenizer("[THINK]", "[/THINK]", special=True),
        "",
    ),
    "channels": (CHANNELS_TEMPLATE, thinking.channels_tokenizer(), "<|channel|>a"),
}


@pytest.fixture(scope="module", params=KINDS)
def random_model(request, tmp_path_factory):
    """Returns a function that samples replies. Each has the same bits with drafts and without, and
    a receipt that proves.
    """
    template, tokenizer, opener = KINDS[request.param]
    text = {"template": template, "tokenizer": tokenizer}

    def build():
        return models.llama(vocab_size=tokenizer.get_vocab_size())

    target = models.save(build(), tmp_path_factory.mktemp("target"), **text)
    draft = models.save(models.blurred(build()), tmp_path_factory.mktemp("draft"), **text)
    bias = dict.fromkeys(ids(opener, tokenizer), 8)
    with Services() as services:
        verifier = services.verifier(target)
        drafted = services.gateway(
            target, verifier, services.drafter(draft), settings=PARSED
        ).client
        plain = services.gateway(target, verifier, settings=PARSED).client

        def sample(chat, **parameters):
            asked = {"max_tokens": 200, "logit_bias": bias, "return_receipt": True, **parameters}
            asks = [ask(chat, seed=it, thinking_token_budget=it, **asked) for it in range(8)]
            replies = together(drafted, asks)
            assert list(map(bits, replies)) == list(map(bits, together(plain, asks)))
            assert all(draft_counts(replies))
            assert all(plain.replay(reply.receipt).proved for reply in replies)
            counts = [reply.usage.reasoning_tokens for reply in replies]
            assert all(count <= budget for budget, count in enumerate(counts))
            return replies, sum(0 < count == budget for budget, count in enumerate(counts))

        sample.kind = request.param
        yield sample


def test_the_answer_follows_the_budget(random_model):
    if random_model.kind == "channels":
        analysis = {"role": "assistant", "content": "<|channel|>analysis<|message|>"}
        chat = Chat([*CHAT.messages, analysis], continue_final_message=True)
    else:
        chat = CHAT
    replies, num_spent = random_model(chat, max_tokens=40, ignore_eos=True)
    assert num_spent >= 3
    assert all(reply.text for reply in replies)


@pytest.mark.parametrize(
    ("asked", "pattern"),
    [
        ({"json_schema": {"enum": [[1], "a"]}}, r'\[1\]|"a"'),
        ({"regex": r"\n?[<a]b"}, r"\n?[<a]b"),
        case({"choice": ["\n\nyes", "no"]}, r"\n\nyes|no", is_usual=False),
        ({"grammar": 'root ::= "x" [0-9]'}, r"x\d"),
    ],
)
def test_a_format_follows_the_thinking(random_model, asked, pattern):
    replies, num_spent = random_model(CHAT, temperature=2, **asked)
    assert num_spent
    for reply in replies:
        assert reply.finish_reason == "stop"
        assert re.fullmatch(pattern, reply.text)


def test_a_forced_call_follows_the_thinking(random_model):
    replies, num_spent = random_model(replace(WITH_TOOLS, tool_choice=WEATHER), temperature=2)
    assert num_spent
    for reply in replies:
        (call,) = reply.tool_calls
        assert (reply.text, reply.finish_reason) == ("", "tool_calls")
        jsonschema.validate(json.loads(call.arguments), WEATHER.parameters)


def test_a_verifier_that_lacks_the_budget_is_given_no_request_with_one(services, tmp_path):
    model = thinking.saying(tmp_path, CHAT, "Hello", thinking.template(), TOKENIZER)
    verifier = services.verifier(model)
    verifier.engine.info = replace(verifier.engine.info, applies_token_rules=False)
    client = services.gateway(model, verifier, settings=PARSED).client
    assert client.generate(CHAT).text == "Hello"
    for asked in ({"thinking_token_budget": 1}, {"bad_words": ["a"]}, {"allowed_token_ids": [5]}):
        with pytest.raises(RequestError, match="upgrade it"):
            client.generate(CHAT, **asked)
