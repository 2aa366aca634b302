"""Tool calls through the services. tests/http has them through OpenAI's client."""

import json
from dataclasses import replace

import jsonschema
import pytest

from seedspec import Chat, InvalidRequestError, Tool, ToolCall
from tests.support import models, tokenizers
from tests.support.services import ask, bits, together
from tests.support.tokenizers import EOS, TEMPLATE, ids
from tests.support.tools import CLOCK, OSLO, TEMPLATES, WEATHER

QUESTION = [{"role": "user", "content": "Hi"}]
CHAT = Chat(QUESTION, tools=[WEATHER, CLOCK])


@pytest.fixture
def serve(services, tmp_path):
    """A random model with that template: with a drafter, and without."""

    def start(template):
        target = models.save(models.llama(), tmp_path / "target", template=template)
        draft = models.save(models.blurred(models.llama()), tmp_path / "draft")
        return services.serve(target, draft).client, services.serve(target).client

    return start


def sample(clients, chat, count=12, **parameters):
    asks = [ask(chat, seed=seed, max_tokens=300, **parameters) for seed in range(count)]
    replies = together(clients[0], asks)
    assert list(map(bits, replies)) == list(map(bits, together(clients[1], asks)))
    for call in (call for reply in replies for call in reply.tool_calls):
        schema = WEATHER.parameters if call.name == "weather" else {"const": {}}
        jsonschema.validate(json.loads(call.arguments), schema)
    return replies


@pytest.mark.parametrize("style", TEMPLATES)
def test_a_named_or_required_call_is_forced(serve, style):
    clients = serve(TEMPLATES[style])
    for reply in sample(clients, replace(CHAT, tool_choice=WEATHER)):
        assert (reply.text, reply.finish_reason) == ("", "tool_calls")
        assert [call.name for call in reply.tool_calls] == ["weather"]

    required = replace(CHAT, tool_choice="required")
    replies = sample(clients, required, temperature=5)
    assert {call.name for reply in replies for call in reply.tool_calls} == {"weather", "clock"}
    assert (max(len(reply.tool_calls) for reply in replies) > 1) == (style == "tagged")
    single = sample(clients, replace(required, parallel_tool_calls=False), temperature=5)
    assert {len(reply.tool_calls) for reply in single} == {1}


def test_tools_beside_a_format_give_a_call_or_an_answer(serve):
    chat = Chat(QUESTION, tools=[replace(WEATHER, strict=True)], parallel_tool_calls=False)
    schema = {"const": {"name": "weather"}}
    replies = sample(serve(TEMPLATES["tagged"]), chat, json_schema=schema, temperature=5)
    outcomes = {(reply.text.replace(" ", ""), reply.finish_reason) for reply in replies}
    assert outcomes == {('{"name":"weather"}', "stop"), ("", "tool_calls")}


def test_without_markers_a_format_cannot_be_told_from_a_call(serve):
    with pytest.raises(InvalidRequestError, match="json_object: cannot be combined"):
        serve(TEMPLATES["llama"])[1].generate(CHAT, json_object=True)


@pytest.fixture
def saying(services, tmp_path):
    """A model that wants to answer CHAT with the text, and is its own drafter."""

    def start(text, style, tokenizer=tokenizers.TOKENIZER):
        prompt_length = len(ids("weather;clock;user:Hi", tokenizer))
        script = [EOS] * (prompt_length - 1) + ids(text, tokenizer)
        model = models.scripted(
            tmp_path, script, 256, template=TEMPLATES[style], tokenizer=tokenizer
        )
        return services.serve(model, model).client

    return start


TAGGED_CALL = f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>'
LLAMA_CALL = f'{{"name": "weather", "parameters": {OSLO}}}'


def outline(reply):
    return reply.text, [call.arguments for call in reply.tool_calls], reply.finish_reason


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("style", "text", "expected"),
    [
        ("tagged", f"Wait.\n{TAGGED_CALL}\n{TAGGED_CALL}", ("Wait.", [OSLO] * 2, "tool_calls")),
        ("tagged", "It is <warm>.", ("It is <warm>.", [], "stop")),
        ("llama", LLAMA_CALL, ("", [OSLO], "tool_calls")),
        ("llama", "It is {warm}.", ("It is {warm}.", [], "stop")),
    ],
)
def test_auto_reads_what_the_model_chose(saying, style, text, expected, strict):
    chat = replace(CHAT, tools=[replace(WEATHER, strict=strict), CLOCK])
    assert outline(saying(text, style).generate(chat, seed=0)) == expected


@pytest.mark.parametrize(("style", "text"), [("tagged", TAGGED_CALL), ("llama", LLAMA_CALL)])
def test_a_strict_tool_is_enforced_under_auto(saying, style, text):
    client = saying(text.replace('": 2', '": 7'), style)
    assert '"days": 7' in client.generate(CHAT, seed=0).tool_calls[0].arguments
    strict = replace(CHAT, tools=[replace(WEATHER, strict=True), CLOCK])
    (call,) = client.generate(strict, seed=0).tool_calls
    jsonschema.validate(json.loads(call.arguments), WEATHER.parameters)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_markers_that_are_special_tokens(saying, choice):
    tokenizer = tokenizers.byte_level()
    tokenizer.add_special_tokens(["<tool_call>", "</tool_call>"])
    reply = saying(TAGGED_CALL, "tagged", tokenizer).generate(replace(CHAT, tool_choice=choice))
    assert outline(reply) == ("", [OSLO], "tool_calls")
    assert reply.token_ids[0] == tokenizer.token_to_id("<tool_call>")


def test_a_call_that_is_cut_before_its_arguments_comes_back_as_text(saying):
    reply = saying(TAGGED_CALL, "tagged").generate(CHAT, max_tokens=20)
    assert outline(reply) == ('<tool_call>\n{"name": ', [], "length")


def test_what_the_template_is_shown(serve):
    client = serve(TEMPLATES["tagged"])[1]
    call = ToolCall("call_1", "weather", '{"city": "東京"}')
    history = [
        *QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [call, ToolCall("2", "clock", "")]},
        {"role": "tool", "content": "Rain", "tool_call_id": call.id},
    ]
    chat = replace(CHAT, messages=history)
    turns = (
        'user:Hiassistant:<tool_call>{"name": "weather", "arguments": {"city": "東京"}}</tool_call>'
        '<tool_call>{"name": "clock", "arguments": {}}</tool_call>tool:Rain'
    )
    for choice, text in [("auto", f"weather;clock;{turns}"), ("none", turns)]:
        shown = client.generate(replace(chat, tool_choice=choice), echo=True, max_tokens=0)
        assert shown.prompt_text == text


CALLED = {"role": "assistant", "content": "", "tool_calls": [ToolCall("1", "clock", "{}")]}
UNENFORCEABLE = Tool("a", parameters={"properties": {"b": {"uniqueItems": True}}})


@pytest.mark.parametrize(
    ("template", "chat", "message"),
    [
        (TEMPLATE, CHAT, "chat.tools: the model's chat template has no place for tools"),
        (TEMPLATE, Chat([CALLED]), "chat.messages: .* no place for tool calls"),
        ("Hi", Chat([{"role": "tool", "content": "3"}]), "no place for results"),
        (TEMPLATES["other"], CHAT, "tool_choice: auto needs a template"),
        (TEMPLATES["tagged"], replace(CHAT, tool_choice=Tool("x")), "must be one of the tools"),
        (TEMPLATES["tagged"], Chat(QUESTION, tool_choice="required"), "there are no tools"),
        (TEMPLATES["tagged"], replace(CHAT, tools=[CLOCK] * 2), r"tools\[1\].name: must be unique"),
        (TEMPLATES["tagged"], replace(CHAT, tools=[Tool('a"')]), r"tools\[0\].name: must be 1 to"),
        (
            TEMPLATES["tagged"],
            Chat(QUESTION, tools=[UNENFORCEABLE], tool_choice="required"),
            "chat.tools: .*uniqueItems",
        ),
    ],
    ids=range(9),
)
def test_tools_that_cannot_be_served_are_refused(serve, template, chat, message):
    with pytest.raises(InvalidRequestError, match=message):
        serve(template)[1].generate(chat)
