"""Rendering chats: learning a template's style, and giving it a chat in a form that it takes."""

import json
from dataclasses import replace

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from gateway.text.chat_template import ChatTemplate
from gateway.text.codec import TextCodec
from gateway.tools.styles import BARE, CHANNEL_CALLS, LLAMA_3, TAGGED
from gateway.tools.writer import write_calls
from gateway.validation.chats import check_chat
from seedspec import Chat, InvalidRequestError, ToolCall
from seedspec.model.files import ModelFiles
from tests.support import tokenizers
from tests.support.thinking import CHANNELS_TEMPLATE
from tests.support.tokenizers import TEMPLATE
from tests.support.tools import CLOCK, OSLO, SAMPLES, TEMPLATES, WEATHER, parse, template_with

QUESTION = {"role": "user", "content": "Hi"}
CHAT = Chat([QUESTION], tools=[WEATHER, CLOCK])
CALLS = [ToolCall("call_" + "a" * 24, "weather", OSLO), ToolCall("call_" + "b" * 24, "clock", "{}")]
OBJECT = "<tool_call>{{ f | tojson }}</tool_call>"


@pytest.fixture(scope="module")
def codec_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    tokenizers.save(folder)
    (folder / "config.json").write_text("{}")
    return lambda template: TextCodec(ModelFiles.locate(str(folder)), template)


@pytest.fixture
def check(codec_of):
    def run(template, chat, parses_reasoning=False, has_format=False):
        return check_chat(chat, codec_of(template), parses_reasoning, "chat", has_format)

    return run


def after(calls=CALLS, content="", **fields):
    """CHAT on its next turn. The results come in the other order."""
    results = [{"role": "tool", "content": it.name[0], "tool_call_id": it.id} for it in calls]
    turn = {"role": "assistant", "content": content, "tool_calls": calls, **fields}
    return replace(CHAT, messages=[QUESTION, turn, *reversed(results)])


def instructing(instructions):
    """A template that shows tools, and has no place for calls."""
    return f"{{{{ tools | tojson }}}}\n{{{{ {instructions!r} }}}}{TEMPLATE}"


@pytest.mark.parametrize("name", SAMPLES)
def test_a_template_takes_back_the_calls_that_were_read_in_its_style(check, name):
    sample = SAMPLES[name]
    style = check(sample.template, CHAT)[1].style
    found = parse(style, [sample.reply])[1]
    assert found == [(call.name, call.arguments) for call in CALLS]
    turn = check(sample.template, after())[0].split("assistant:")[1].partition("</s>")[0]
    assert parse(style, [turn]) == ("", found)


@pytest.mark.parametrize(
    ("instructions", "written"),
    [
        (
            'Use <tool_call></tool_call>:\n<tool_call>\n{"name": <name>, "arguments": <json>}\n'
            "</tool_call>",
            '<tool_call>\n{"name": "f", "arguments": {"a": "b"}}\n</tool_call>',
        ),
        (
            'Write <calls>[{"name": "n", "parameters": {"k": 1}}, ...]</calls>.',
            '<calls>[{"name": "f", "parameters": {"a": "b"}}]</calls>',
        ),
        (
            'Reply with {"name": function name, "parameters": its arguments}.',
            '{"name": "f", "parameters": {"a": "b"}}',
        ),
        (
            "Reply with <|calls|> followed by a JSON list of them.",
            '<|calls|>[{"name": "f", "arguments": {"a": "b"}}]',
        ),
        (
            "<c>\n<function=name>\n<parameter=key>\nvalue\n</parameter>\n</function>\n</c>",
            "<c>\n<function=f>\n<parameter=a>\nb\n</parameter>\n</function>\n</c>",
        ),
        ("Write [func1(key=value), func2(key=value)] only.", '[f(a="b")]'),
    ],
)
def test_a_style_is_taken_from_instructions_and_calls_go_in_the_content(
    check, instructions, written
):
    template = instructing(instructions)
    text, offer = check(template, after([ToolCall("1", "f", '{"a": "b"}')], "Wait."))
    assert write_calls(offer.style, [("f", {"a": "b"})]) == written
    assert f"assistant: Wait.\n{written}<|end|>tool: f" in text


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (instructing("Call them."), "tool_choice: auto needs a template that shows how a call"),
        (template_with("<c>{{ f.name }}:{{ f.arguments.values() | join }}"), "auto needs a temp"),
        (CHANNELS_TEMPLATE, "tool_choice: auto needs .* --reasoning-parser auto"),
        (TEMPLATE, "tools: .* no place for tools; .* file .* --chat-template smollm2-tools"),
    ],
    ids=range(4),
)
def test_auto_is_refused_with_the_remedy(check, template, message):
    with pytest.raises(InvalidRequestError, match=message):
        check(template, CHAT)


def test_instructions_give_the_style_where_rendered_calls_cannot_be_read(check):
    template = "Write [f(a=1)]." + template_with("{{ f.name }} {{ f.arguments.values() | join }}")
    assert check(template, CHAT)[1].style.name == "python"


def test_space_before_a_turn_is_no_part_of_a_style(check):
    source = SAMPLES["python"].template
    template = source.replace("{{ m.role }}", "{{ ' ' if m.tool_calls else '' }}{{ m.role }}")
    assert check(template, CHAT)[1].style == SAMPLES["python"].style()


def test_an_end_of_sequence_is_no_part_of_a_marker(check):
    call = "<c>{{ f | tojson }}</c></s><more>"
    style = check(template_with(call), CHAT)[1].style
    assert (style.tail, style.between) == ("</c>", None)


def test_a_template_is_learned_once(codec_of, monkeypatch):
    codec, renders, render = codec_of(SAMPLES["mistral list"].template), [], ChatTemplate.render
    check_chat(after(), codec, False, "chat")
    monkeypatch.setattr(
        ChatTemplate,
        "render",
        lambda it, chat, form: renders.append(chat) or render(it, chat, form),
    )
    check_chat(after(), codec, False, "chat")
    assert {chat.messages[0]["content"] for chat in renders} == {"Hi"}


@pytest.mark.parametrize(
    ("template", "changes", "has_format", "expected"),
    [
        (SAMPLES["parameters"].template, {"tool_choice": "required"}, False, TAGGED),
        (SAMPLES["parameters"].template, {"parallel_tool_calls": False}, False, TAGGED),
        (SAMPLES["parameters"].template, {"tools": [replace(CLOCK, strict=True)]}, False, TAGGED),
        (SAMPLES["parameters"].template, {}, True, TAGGED),
        (SAMPLES["mistral"].template, {"tool_choice": CLOCK}, False, BARE),
        (TEMPLATES["tagged"], {}, False, TAGGED),
    ],
    ids=range(6),
)
def test_released_requests_keep_their_style_unless_thinking_is_parsed(
    check, template, changes, has_format, expected
):
    chat = replace(CHAT, **changes)
    assert check(template, chat, False, has_format)[1].style == expected
    assert check(template, chat, True, has_format)[1].style.name in ("xml", "json")


def test_styles_that_need_no_learning(check):
    assert check(TEMPLATES["llama"], CHAT, parses_reasoning=True)[1].style == LLAMA_3
    assert check(CHANNELS_TEMPLATE, CHAT, parses_reasoning=True)[1].style == CHANNEL_CALLS


def refusing(condition):
    return f"{{{{ raise_exception('No') if {condition} else '' }}}}"


def test_ids_are_mapped_only_for_a_template_that_needs_it(check):
    text = check(SAMPLES["mistral list"].template, after())[0]
    calls = json.loads(text.partition("[TOOL_CALLS]")[2].partition("</s>")[0])
    assert f"tool:c{calls[1]['id']}</s>tool:w{calls[0]['id']}</s>" in text
    assert calls[0]["id"] != calls[1]["id"]
    assert CALLS[0].id in check(template_with(OBJECT + "{{ call.id }}"), after())[0]


def test_calls_get_a_turn_each_where_the_template_takes_one(check):
    template = template_with(OBJECT, check=refusing("m.tool_calls | length > 1"))
    first, second = (write_calls(TAGGED, [(it.name, json.loads(it.arguments))]) for it in CALLS)
    expected = f"assistant:Wait.{first}</s>tool:w</s>assistant:{second}</s>tool:c</s>assistant:"
    assert check(template, after(content="Wait."))[0].endswith(expected.replace("\n", ""))


@pytest.mark.parametrize("name", ["mistral", "fenced", "parameters"])
@pytest.mark.parametrize(
    "arguments", ['{"city": "Os', '["Os"]', '{"Os": NaN}', '{"Os": "\\ud800"}']
)
def test_arguments_that_are_no_object_are_shown(check, name, arguments):
    text = check(SAMPLES[name].template, after([ToolCall("1", "weather", arguments)]))[0]
    assert b"Os" in text.encode()


EMPTY = replace(CHAT, messages=[QUESTION, {"role": "assistant", "content": ""}, QUESTION])


@pytest.mark.parametrize(
    ("check_source", "chat"),
    [
        (refusing("m.tool_calls and m.content is not none"), after()),
        (refusing("m.tool_calls and m.content"), after(content="Wait.")),
        (refusing("not m.tool_calls and not m.content"), EMPTY),
        (refusing("m.role == 'assistant' and m.reasoning_content is undefined"), after()),
        (
            "{{ m.thinking }}" + refusing("m.thinking and m.content"),
            after(content="a", reasoning_content="b"),
        ),
        ("{% for t in tools %}{{ '' + t.function.description }}{% endfor %}", CHAT),
        ("{% for t in tools %}{{ t.function.parameters.properties | length }}{% endfor %}", CHAT),
    ],
    ids=range(7),
)
def test_a_particular_template_takes_what_the_server_returns(check, check_source, chat):
    text = check(template_with(OBJECT, check=check_source), chat)[0]
    assert (OSLO in text) == ("tool_calls" in chat.messages[1 % len(chat.messages)])


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking", "none"])
def test_thinking_is_given_under_the_key_that_the_template_reads(check, key):
    template = template_with(OBJECT, check=f"({{{{ m.{key} }}}})")
    assert ("(Hm)" in check(template, after(reasoning_content="Hm"))[0]) == (key != "none")


def test_variables_reach_the_template_as_data(check):
    variables = {"enable_thinking": False, "self": 1, "note": "{{ 1 + 1 }}"}
    chat = Chat([QUESTION], chat_template_kwargs=variables)
    assert check("{{ enable_thinking }} {{ note }}", chat)[0] == "False {{ 1 + 1 }}"


@pytest.mark.parametrize(
    "name", ["messages", "tools", "add_generation_prompt", "bos_token", "raise_exception", "range"]
)
def test_a_variable_cannot_replace_one_of_the_servers(check, name):
    with pytest.raises(InvalidRequestError, match=f"chat_template_kwargs: cannot set '{name}'"):
        check(TEMPLATE, Chat([QUESTION], chat_template_kwargs={name: []}))


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.replace("content", "content | trim")])
@pytest.mark.parametrize("content", ["It is ", "Hi", ""])
@pytest.mark.parametrize(
    "option", [{"continue_final_message": True}, {"add_generation_prompt": False}]
)
def test_a_chat_ends_as_in_transformers(check, template, content, option):
    messages = [QUESTION, {"role": "assistant", "content": content}]
    expected = render_jinja_template([messages], chat_template=template, bos_token="<s>", **option)
    assert check(template, Chat(messages, **option))[0] == expected[0][0]


@pytest.mark.parametrize(
    ("template", "opens", "message"),
    [
        (TEMPLATE, True, "cannot be combined with add_generation_prompt"),
        ("Hi", None, "does not show"),
    ],
)
def test_a_message_that_cannot_be_continued(check, template, opens, message):
    chat = Chat([QUESTION], continue_final_message=True, add_generation_prompt=opens)
    with pytest.raises(InvalidRequestError, match=f"continue_final_message: .*{message}"):
        check(template, chat)


FIRST_SYSTEM = (
    "{{ messages[0].content if messages[0].role == 'system' else '' }}"
    "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("roles", "index"),
    [(["system", "system", "user"], 1), (["user", "system"], 1), (["system", "user", "other"], 2)],
)
def test_a_message_that_the_template_would_drop_is_refused(check, roles, index):
    chat = Chat([{"role": role, "content": "Same"} for role in roles])
    with pytest.raises(
        InvalidRequestError, match=rf"messages\[{index}\]: .* this {roles[index]} m"
    ):
        check(FIRST_SYSTEM, chat)
    assert check(TEMPLATE, chat)[0].count("Same") == len(roles)


def test_a_system_message_that_is_a_switch_is_not_dropped(check):
    chat = Chat([{"role": "system", "content": "think"}, QUESTION])
    assert check("{{ messages[0].content == 'think' }}", chat)[0] == "True"


def test_a_message_with_calls_cannot_be_continued(check):
    called = {"role": "assistant", "content": "", "tool_calls": [ToolCall("a", "clock", "{}")]}
    with pytest.raises(InvalidRequestError, match="continue_final_message: cannot continue"):
        check(TEMPLATE, Chat([QUESTION, called], continue_final_message=True))
