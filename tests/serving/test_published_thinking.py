"""A published model that thinks and calls tools, through an agent's whole loop."""

import json
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from seedspec import Chat, Completion, Tool
from tests.support.services import bits
from tests.support.thinking import PARSED

pytestmark = [pytest.mark.large, pytest.mark.hub, pytest.mark.timeout(3600)]

MODEL = "HuggingFaceTB/SmolLM3-3B"
WEATHER = Tool(
    "get_weather",
    "Gives the weather in a city now.",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)
CHAT = Chat(
    [
        {"role": "system", "content": "Think before you act."},
        {"role": "user", "content": "I fly to the capital of Norway today. Do I need a coat?"},
    ],
    tools=[WEATHER],
)
ASKED = {"seed": 1, "temperature": 0.6, "thinking_token_budget": 96, "max_tokens": 250}


def loop(client, salt):
    """Returns the reply with the call, and the one that follows its result."""

    def turn(chat):
        asked = {**ASKED, "logprobs": 1, "return_receipt": True, "cache_salt": salt}
        return Completion.join(client.stream(chat, **asked))

    first = turn(CHAT)
    (call,) = first.tool_calls
    said = {"content": first.text, "reasoning_content": first.reasoning_content}
    turns = [
        {"role": "assistant", **said, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'},
    ]
    return first, turn(replace(CHAT, messages=[*CHAT.messages, *turns]))


def test_a_loop_has_the_same_bits_alone_and_among_seven_streams(services):
    verifier = services.verifier(MODEL, threads=2, max_model_len=2048, kv_cache_tokens=16384)
    alone = services.gateway(MODEL, verifier, settings=PARSED).client
    first, second = replies = loop(alone, "alone")
    assert first.reasoning_content
    assert (first.finish_reason, first.tool_calls[0].name) == ("tool_calls", "get_weather")
    assert json.loads(first.tool_calls[0].arguments) == {"city": "Oslo"}
    assert (second.finish_reason, second.tool_calls) == ("stop", ())
    assert "17" in second.text

    front = services.gateway(MODEL, verifier, services.drafter("suffix"), 2, settings=PARSED)
    with ExitStack() as others:
        for index in range(7):
            stream = front.client.stream(f"Story {index}:", seed=index, ignore_eos=True)
            next(others.enter_context(closing(stream)))
        crowded = loop(front.client, "crowded")
        assert len(front.gateway.lanes[0].scheduler.running) >= 7
    assert list(map(bits, crowded)) == list(map(bits, replies))
    assert any(reply.usage.accepted_draft_tokens for reply in crowded)
    for reply in replies:
        audit = alone.replay(reply.receipt)
        assert (audit.finding, audit.proved_tokens) == ("", len(reply.token_ids))
        print(reply.reasoning_content, reply.text, reply.tool_calls, reply.usage, sep="\n")
