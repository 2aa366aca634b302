"""Calls in the styles that are learned from templates, through the services."""

import json
from dataclasses import replace

import pytest

from seedspec import Chat, Completion
from tests.support import models
from tests.support.thinking import PARSED
from tests.support.tokenizers import EOS, ids
from tests.support.tools import CLOCK, OSLO, SAMPLES, WEATHER

QUESTION = {"role": "user", "content": "Hi"}
CHAT = Chat([QUESTION], tools=[WEATHER, CLOCK])


def outline(reply):
    return reply.text, [call.arguments for call in reply.tool_calls], reply.finish_reason


@pytest.mark.parametrize("name", ["mistral list", "fenced", "parameters", "invoke", "python"])
def test_calls_are_streamed_forced_proved_and_taken_back(services, tmp_path, name):
    sample, tokenizer = SAMPLES[name], SAMPLES[name].tokenizer()
    script = [EOS] * (len(ids("weather;clock;user:Hi</s>assistant:", tokenizer)) - 1)
    script += ids(sample.reply, tokenizer)
    model = models.scripted(tmp_path, script, 384, template=sample.template, tokenizer=tokenizer)
    client = services.serve(model, model, settings=PARSED).client

    pieces = list(client.stream(CHAT, seed=0, return_receipt=True))
    reply = Completion.join(pieces)
    assert outline(reply) == ("", [OSLO, "{}"], "tool_calls")
    deltas = [it.arguments for piece in pieces for it in piece.tool_call_deltas if it.index == 0]
    assert "".join(deltas) == OSLO

    def generate(chat, **parameters):
        return client.generate(chat, seed=0, return_receipt=True, **parameters)

    strict = generate(replace(CHAT, tools=[replace(WEATHER, strict=True), CLOCK]))
    required = generate(replace(CHAT, tool_choice="required"))
    assert outline(strict) == outline(required) == outline(reply)
    assert outline(generate(CHAT, stop=["TOOL_CALLS", "|"])) == outline(reply)
    single = generate(replace(CHAT, parallel_tool_calls=False))
    assert outline(single) == ("", [OSLO], "tool_calls")
    assert strict.token_ids == required.token_ids == reply.token_ids
    cut = generate(CHAT, max_tokens=len(ids(sample.reply.partition("slo")[0], tokenizer)))
    assert outline(cut) == ("", ['{"city": "O'], "length")

    for each in (reply, strict, required, single, cut):
        assert json.loads(each.receipt)["parameters"]["tools"]["style"] == sample.style().name
        assert client.replay(each.receipt).proved
    for calls in (reply.tool_calls, cut.tool_calls):
        turn = {"role": "assistant", "content": "", "tool_calls": calls}
        results = [{"role": "tool", "content": "Sun", "tool_call_id": it.id} for it in calls]
        chat = replace(CHAT, messages=[QUESTION, turn, *results])
        assert "tool:Sun" in client.generate(chat, echo=True, max_tokens=0).prompt_text
