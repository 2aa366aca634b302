"""Thinking and tool calls on the chat route."""

import pytest

from gateway.config import ReplySettings
from tests.support import models, thinking
from tests.support.http import CHAT, Http
from tests.support.services import Services
from tests.support.tokenizers import ids

TOKENIZER = thinking.tokenizer("<think>", "</think>")
TOOLS = [{"type": "function", "function": {"name": "w"}}]
ASKED = {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS, "seed": 1}
PROMPT = "w;user:Hi<|end|>assistant:"
ARGUMENTS = '{"city": "Paris", "days": 3}'
CALL = f'<tool_call>\n{{"name": "w", "arguments": {ARGUMENTS}}}\n</tool_call>'


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    """To ASKED it thinks "Hmm", and then makes two calls."""
    script = ids(f"{PROMPT}<think>Hmm</think>{CALL}\n{CALL}", TOKENIZER)[1:]
    text = {"tokenizer": TOKENIZER, "template": thinking.template()}
    model = models.scripted(tmp_path_factory.mktemp("thinker"), script, context=256, **text)
    settings = {"replies": ReplySettings(parses_reasoning=True, clamps_max_tokens=True)}
    with Services() as services:
        yield Http(services.serve(model, http=True, settings=settings).url)


def prompt_of(http, **changes):
    """Returns the text that the model sees, which /tokenize must agree on."""
    body = {"messages": ASKED["messages"], "tools": TOOLS, **changes}
    seen = http.post(CHAT, **body, max_tokens=0, return_token_ids=True)["prompt_token_ids"]
    assert http.post("/tokenize", **body)["tokens"] == seen
    return TOKENIZER.decode(seen, skip_special_tokens=False)


def test_the_thinking_comes_apart(http):
    body = http.post(CHAT, **ASKED, max_tokens=65535)
    (choice,) = body["choices"]
    message = choice["message"]
    assert (message["reasoning_content"], message["reasoning"]) == ("Hmm", "Hmm")
    assert (message["content"], choice["finish_reason"]) == (None, "tool_calls")
    assert body["usage"]["completion_tokens_details"]["reasoning_tokens"] == len("Hmm")

    deltas = [chunk["choices"][0]["delta"] for chunk in http.stream(CHAT, **ASKED)]
    for name in ("reasoning_content", "reasoning"):
        assert "".join(delta.get(name) or "" for delta in deltas) == "Hmm"


def test_a_budget_ends_the_thinking(http):
    (choice,) = http.post(CHAT, **ASKED, thinking_token_budget=2, max_tokens=6)["choices"]
    assert choice["message"]["reasoning_content"] == "Hm"


def test_arguments_come_as_deltas(http):
    chunks = http.stream(CHAT, **ASKED)
    deltas = [it for chunk in chunks for it in chunk["choices"][0]["delta"].get("tool_calls", ())]
    calls = []
    for delta in deltas:
        if delta.pop("index") == len(calls):
            calls.append(delta)
        else:  # clients join all strings, so only a first delta may have a name or an id
            assert ([*delta], [*delta["function"]]) == (["function"], ["arguments"])
            calls[-1]["function"]["arguments"] += delta["function"]["arguments"]
    assert [call["function"]["arguments"] for call in calls] == [ARGUMENTS] * 2
    assert calls == http.post(CHAT, **ASKED)["choices"][0]["message"]["tool_calls"]
    assert len(deltas) > 2 * len(calls)


def test_what_the_template_is_told(http):
    assert prompt_of(http) == prompt_of(http, reasoning_effort="high") == PROMPT
    for off in ({"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}):
        assert prompt_of(http, **off) == f"{PROMPT}<think></think>"
    assert prompt_of(http, add_generation_prompt=False) == "w;user:Hi<|end|>"
    begun = [*ASKED["messages"], {"role": "assistant", "content": "It is"}]
    assert prompt_of(http, messages=begun, continue_final_message=True) == f"{PROMPT}It is"
    both = {"continue_final_message": True, "add_generation_prompt": True}
    assert http.call("POST", CHAT, {**ASKED, "messages": begun, **both})[0] == 400


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"reasoning_content": "so"}, "<think>so</think>"),
        ({"reasoning": "so"}, "<think>so</think>"),
        ({"reasoning": "so", "reasoning_content": "so"}, "<think>so</think>"),
        ({"id": "m", "provider_specific_fields": {"refusal": None}, "images": []}, ""),
        ({"thinking_blocks": [{"type": "thinking"}], "reasoning_details": [{}]}, ""),
        ({"content": "a", "refusal": ""}, "a"),
        ({"refusal": "No"}, "No"),
        ({"content": [{"type": "refusal", "refusal": "No"}]}, "No"),
    ],
)
def test_what_an_earlier_message_may_hold(http, fields, shown):
    messages = [{"role": "assistant", **fields}, *ASKED["messages"]]
    assert prompt_of(http, messages=messages) == f"w;assistant:{shown}<|end|>{PROMPT[2:]}"


def test_its_own_message_can_be_sent_back(http):
    message = http.post(CHAT, **ASKED)["choices"][0]["message"]
    call, _ = message["tool_calls"]
    call["provider_specific_fields"] = call["function"]["provider_specific_fields"] = {"a": 1}
    assert prompt_of(http, messages=[message]).startswith(
        f"w;assistant:<think>Hmm</think>{CALL}{CALL}"
    )
    call["function"]["arguments"] = '{"city": "Par'
    assert CALL in prompt_of(http, messages=[message])
