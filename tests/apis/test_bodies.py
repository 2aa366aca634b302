"""Each body is read as the equal chat, or refused in its API's shape by its own field's name."""

import pytest

from gateway.fronts.http.messages_api import requests as messages_api
from gateway.fronts.http.requests import translate_chat
from gateway.fronts.http.responses_api import requests as responses_api
from tests.apis.streams import COUNT, MESSAGES, RESPONSES
from tests.support.http import Http

HI = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Of a city", "parameters": SCHEMA, "strict": True}
TOOL = {"name": "weather", "description": "Of a city", "input_schema": SCHEMA, "strict": True}
CHAT_TOOLS = {"tools": [{"type": "function", "function": FUNCTION}]}
CHAT_CHOICE = {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
CHAT_FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
OSLO = {"name": "weather", "arguments": '{"city": "Oslø"}'}
LOOP = [
    {"role": "system", "content": "Be brief"},
    HI,
    {
        "role": "assistant",
        "reasoning_content": "Hm",
        "content": "Wait",
        "tool_calls": [{"id": it, "function": OSLO} for it in "ab"],
    },
    *({"role": "tool", "tool_call_id": it, "content": "Rain"} for it in "ab"),
    {"role": "user", "content": "So?"},
]
OURS = {
    "seed": 3,
    "seed_scope": "prompt",
    "top_k": 5,
    "temperature": 0.5,
    "priority": 2,
    "cache_salt": "s",
    "return_receipt": True,
    "return_token_ids": True,
    "thinking_token_budget": 9,
    "chat_template_kwargs": {"enable_thinking": False},
    "logit_bias": {"5": 1},
    "bad_words": ["the"],
    "structured_outputs": {"regex": "a+"},
    "date": "2025-01-02",
}
CACHED = {"cache_control": {"type": "ephemeral"}}
IMAGE = [{"type": "text", "text": "See"}, {"type": "image", "source": {}}]


def parts(kind, *texts, **more):
    return [{"type": kind, "text": text, **more} for text in texts]


def switches(is_on):
    return {"chat_template_kwargs": {"enable_thinking": is_on, "thinking": is_on}}


def assert_same(translation, chat):
    expected = translate_chat({"messages": [HI], **chat})
    assert (translation.prompts, translation.parameters) == (expected.prompts, expected.parameters)


@pytest.mark.parametrize(
    ("body", "chat"),
    [
        (OURS, OURS),
        (
            {
                "instructions": "Be brief",
                "input": [
                    {"type": "message", "role": "user", "content": parts("input_text", "H", "i")},
                    {"type": "reasoning", "id": "r", "summary": parts("summary_text", "Hm")},
                    {"role": "assistant", "content": parts("output_text", "Wait", annotations=[])},
                    *({"type": "function_call", "call_id": it, **OSLO} for it in "ab"),
                    {"type": "function_call_output", "call_id": "a", "output": "Rain"},
                    {
                        "type": "function_call_output",
                        "call_id": "b",
                        "output": parts("input_text", "Rain"),
                    },
                    LOOP[-1],
                ],
            },
            {"messages": LOOP},
        ),
        (
            {"input": (turns := [{"role": it, "content": "a"} for it in ["assistant"] * 2])},
            {"messages": turns},
        ),
        (
            {
                "tools": [{"type": "function", **FUNCTION}],
                "tool_choice": {"type": "function", "name": "weather"},
                "parallel_tool_calls": False,
            },
            {**CHAT_TOOLS, **CHAT_CHOICE, "parallel_tool_calls": False},
        ),
        ({"text": {"format": {**FORMAT, "name": "n", "strict": True}}}, CHAT_FORMAT),
        (
            {"text": {"format": {"type": "json_object"}}},
            {"response_format": {"type": "json_object"}},
        ),
        ({"reasoning": {"effort": "low", "summary": "auto"}}, {"reasoning_effort": "low"}),
        (
            {"max_output_tokens": 5, "top_logprobs": 2},
            {"max_tokens": 5, "logprobs": True, "top_logprobs": 2},
        ),
        (
            {
                "store": True,
                "background": False,
                "previous_response_id": None,
                "truncation": "disabled",
                "include": ["reasoning.encrypted_content"],
                "text": {"format": {"type": "text"}, "verbosity": "medium"},
                "prompt_cache_key": "k",
                "n": 1,
            },
            {},
        ),
    ],
)
def test_a_responses_body_is_the_equal_chat(body, chat):
    assert_same(responses_api.translate({"input": "Hi", **body}), chat)


USE = {"type": "tool_use", "name": "weather", "input": {"city": "Oslø"}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "Rain"}
BLOCKS = [
    {"type": "thinking", "thinking": "Hm", "signature": "any"},
    *parts("text", "Wait", citations=None),
    *({**USE, "id": it} for it in "ab"),
]
RESULTS = [
    {**RESULT, "is_error": False},
    {**RESULT, "tool_use_id": "b", "content": parts("text", "Ra", "in"), **CACHED},
    *parts("text", "So?"),
]
PREFILLED = [HI, {"role": "assistant", "content": "Well,"}]


@pytest.mark.parametrize(
    ("body", "chat"),
    [
        (OURS, OURS),
        (
            {
                "system": parts("text", "x-anthropic-billing-header: 1", "Be ", "brief", **CACHED),
                "messages": [
                    HI,
                    {"role": "assistant", "content": BLOCKS},
                    {"role": "user", "content": RESULTS},
                ],
            },
            {"messages": LOOP},
        ),
        ({"messages": PREFILLED}, {"messages": PREFILLED, "continue_final_message": True}),
        ({"messages": PREFILLED, "continue_final_message": False}, {"messages": PREFILLED}),
        (
            {"tools": [{**TOOL, **CACHED}], "tool_choice": {"type": "tool", "name": "weather"}},
            {**CHAT_TOOLS, **CHAT_CHOICE},
        ),
        (
            {
                "tools": [{**TOOL, "type": "custom"}],
                "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
            },
            {**CHAT_TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
        ),
        ({"stop_sequences": ["END"]}, {"stop": ["END"]}),
        ({"output_config": {"format": FORMAT}}, CHAT_FORMAT),
        ({"output_format": FORMAT}, CHAT_FORMAT),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 9}},
            {**switches(True), "thinking_token_budget": 9},
        ),
        (
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}},
            {**switches(True), "reasoning_effort": "max"},
        ),
        ({"thinking": {"type": "disabled"}}, {**switches(False), "reasoning_effort": "none"}),
        (
            {
                **CACHED,
                "metadata": {"user_id": "u"},
                "context_management": {
                    "edits": [{"type": "clear_thinking_20251015", "keep": "all"}]
                },
            },
            {},
        ),
    ],
)
def test_a_messages_body_is_the_equal_chat(body, chat):
    translation = messages_api.translate({"messages": [HI], "max_tokens": 7, **body})
    assert_same(translation, {"max_tokens": 7, **chat})


@pytest.mark.parametrize(
    ("changes", "field", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "keeps no state"),
        ({"conversation": {"id": "c"}}, "conversation", "keeps no state"),
        ({"background": True}, "background", "keeps no state"),
        ({"input": [HI, {"type": "item_reference", "id": "m"}]}, "input[1]", "keeps no state"),
        ({"input": [HI, {"id": "m"}]}, "input[1]", "keeps no state"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]", "'web_search' is not supported"),
        ({"tool_choice": {"type": "mcp"}}, "tool_choice", "'mcp' is not supported"),
        ({"tool_choice": "any"}, "tool_choice", "'required'"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0]",
            "'input_image' is not supported",
        ),
        ({"input": [{"type": ["\n"]}]}, "input[0]", "is not supported"),
        ({"input": [7]}, "input[0]", "an object"),
        ({"input": [{"type": "function_call", **OSLO}]}, "input[0].call_id", "is required"),
        ({"input": None}, "input", "is required"),
        ({"input": []}, "input", "at least one"),
        ({"input": "a" * 600}, "input", "context"),
        ({"max_output_tokens": 9999}, "max_output_tokens", "context"),
        ({"max_tokens": 5}, "max_tokens", "is not supported"),
        ({"truncation": "auto"}, "truncation", "is not supported"),
        ({"n": 2}, "n", "is not supported"),
        ({"seed": "1"}, "seed", "integer"),
        ({"top_p": 2}, "top_p", "from 0 to 1"),
        ({"top_logprobs": 21}, "top_logprobs", "20"),
        ({"reasoning": {"effort": "low"}}, "reasoning.effort", "--reasoning-parser"),
        ({"tools": [{"type": "function", "name": "a b"}]}, "tools[0].name", "letters"),
        ({"text": {"format": {**FORMAT, "schema": {"type": 1}}}}, "text.format", ""),
    ],
)
def test_a_bad_responses_body_is_refused_by_its_field(front, changes, field, words):
    status, reply = Http(front.url).call("POST", RESPONSES, {"input": "Hi", **changes})
    error = reply["error"]
    assert (status, error["param"], error["type"]) == (400, field, "invalid_request_error")
    assert words in error["message"]
    assert error["message"].isprintable()


@pytest.mark.parametrize("method", ["GET", "DELETE"])
def test_no_response_is_stored(front, method):
    http = Http(front.url)
    made = http.post(RESPONSES, input="Hi", max_output_tokens=1, store=True)
    status, reply = http.call(method, f"{RESPONSES}/{made['id']}")
    assert (status, made["store"]) == (404, False)
    assert "keeps no state" in reply["error"]["message"]


def said(*blocks):
    return {"system": "Be brief", "messages": [HI, {"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("changes", "field", "words"),
    [
        (said(*IMAGE), "messages[1].content[1]", "'image' is not supported"),
        (said({**RESULT, "content": IMAGE}), "messages[1].content[0].content[1]", "'image'"),
        (said({**USE, "id": "a"}), "messages[1].content[0]", "the role user"),
        (said({"type": "text"}), "messages[1].content[0].text", "is required"),
        ({"messages": []}, "messages", "at least one"),
        ({"tools": [{"type": "bash_20250124"}]}, "tools[0]", "'bash_20250124' is not supported"),
        ({"tools": [{**TOOL, "input_schema": {"type": "array"}}]}, "tools[0].input_schema", ""),
        ({"tools": [{**TOOL, "input_examples": [{}]}]}, "tools[0].input_examples", "supported"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name", "must be given"),
        ({"tool_choice": {"type": "any"}}, "tool_choice", "no tools"),
        ({"thinking": {"type": "enabled"}}, "thinking.budget_tokens", "must be given"),
        ({"output_config": {"effort": "low"}}, "output_config.effort", "--reasoning-parser"),
        (
            {"stop": ["a"], "stop_sequences": ["b"]},
            "stop",
            "differs from stop_sequences",
        ),
        (
            {"context_management": {"edits": [{"type": "compact_20260112"}]}},
            "context_management.edits[0]",
            "'compact_20260112' is not supported",
        ),
        ({"mcp_servers": []}, "mcp_servers", "is not supported"),
    ],
)
@pytest.mark.parametrize("path", [MESSAGES, COUNT])
def test_a_bad_messages_body_is_refused_by_its_field(front, path, changes, field, words):
    assert_refused(front, path, changes, field, words)


@pytest.mark.parametrize(
    ("changes", "field", "words"),
    [
        ({"max_tokens": None}, "max_tokens", "is required"),
        ({"messages": [{"role": "user", "content": "a" * 600}]}, "messages", "prompt is too long"),
        ({"stop_sequences": [""]}, "stop_sequences", ""),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 9}},
            "thinking.budget_tokens",
            "--reasoning-parser",
        ),
        ({"output_format": {**FORMAT, "schema": {"type": 1}}}, "output_format", ""),
    ],
)
def test_what_only_a_reply_needs_is_refused_by_its_field(front, changes, field, words):
    assert_refused(front, MESSAGES, changes, field, words)


def assert_refused(front, path, changes, field, words):
    body = {"messages": [HI], "max_tokens": 1, **changes}
    status, reply = Http(front.url).call("POST", path, body)
    assert (status, reply["type"], reply["error"]["type"]) == (
        400,
        "error",
        "invalid_request_error",
    )
    assert reply["error"]["message"].startswith(f"{field}: ")
    assert words in reply["error"]["message"]
