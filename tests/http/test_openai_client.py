"""OpenAI's own package, unpatched, against `seedspec serve`."""

import asyncio
import json
import re
from typing import Literal

import openai
import pydantic
import pytest

from tests.support import models
from tests.support.processes import Server
from tests.support.tokenizers import EOS, ids
from tests.support.tools import TEMPLATES

ASKED = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}


class Forecast(pydantic.BaseModel):
    city: Literal["Oslo", "東京"]
    warm: bool
    days: int = pydantic.Field(ge=1, le=9)


class Report(pydantic.BaseModel):
    title: str = pydantic.Field(max_length=6)
    forecast: Forecast | None


@pytest.fixture(scope="module")
def options(target, draft, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "tools.jinja"
    template.write_text(TEMPLATES["tagged"])
    flags = ["--model", target, "--draft", draft, "--grpc-port", 0, "--http-port", 0]
    flags += ["--num-draft-tokens", 4]
    with Server("serve", *flags, "--served-model-name=tiny", "--chat-template", template) as server:
        url = re.findall(r"http://[\d.:]+", server.log)[-1]
        yield {"base_url": f"{url}/v1", "api_key": "unused", "max_retries": 0}


@pytest.fixture
def client(options):
    # The flag makes the package check each response against its types.
    with openai.OpenAI(**options, _strict_response_validation=True) as opened:
        yield opened


def test_sync_async_and_streamed_replies_agree(client, options):
    chat = {**ASKED, "seed": 4, "max_completion_tokens": 30, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**chat)
    (choice,) = whole.choices
    assert (len(choice.logprobs.content), choice.finish_reason) == (30, "length")
    assert whole.usage.completion_tokens_details.accepted_prediction_tokens > 0
    assert (whole.seed, whole.system_fingerprint[:3]) == (4, "fp_")

    usage = {"include_usage": True}
    *chunks, last = client.chat.completions.create(**chat, stream=True, stream_options=usage)
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == choice.message.content
    assert [e for c in chunks for e in c.choices[0].logprobs.content] == choice.logprobs.content
    assert last.usage.total_tokens == whole.usage.total_tokens

    async def main():
        async with openai.AsyncOpenAI(**options) as other:
            create = other.chat.completions.create
            replies = await asyncio.gather(*(create(**chat) for _ in range(8)))
            deltas = [chunk.choices[0].delta async for chunk in await create(**chat, stream=True)]
        return replies, "".join(delta.content or "" for delta in deltas)

    replies, text = asyncio.run(main())
    assert [reply.choices for reply in replies] == [whole.choices] * 8
    assert text == choice.message.content


def test_completions_and_models(client, options):
    asked = {"model": "tiny", "prompt": "Hello", "seed": 4, "extra_body": {"top_k": 5}}
    (choice,) = client.completions.create(**asked, logprobs=1).choices
    assert len(choice.logprobs.tokens) == 16
    # The package's type for a chunk leaves no room for the null that OpenAI itself sends.
    chunks = openai.OpenAI(**options).completions.create(**asked, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    assert list(client.models.list()) == [client.models.retrieve("tiny")]


def test_errors_raise_the_packages_classes(client):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**ASKED, top_p=7)
    assert refusal.value.param == "top_p"
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(**{**ASKED, "model": "other"})


def test_parse_with_a_pydantic_model(client):
    completion = client.chat.completions.parse(**ASKED, response_format=Report, n=8, seed=0)
    reports = [choice.message.parsed for choice in completion.choices]
    assert {type(report.forecast) for report in reports} == {Forecast, type(None)}


def test_a_required_call_is_parsed_whole_and_streamed(client):
    tools = [openai.pydantic_function_tool(Forecast)]
    asked = {**ASKED, "tools": tools, "tool_choice": "required", "seed": 0, "n": 4}
    asked["logit_bias"] = {EOS: 8}  # so that a random model stops calling
    whole = client.chat.completions.parse(**asked)
    with client.chat.completions.stream(**asked) as stream:
        streamed = stream.get_final_completion()

    def calls(completion):
        return [
            (choice.index, choice.finish_reason, call.id, call.function.parsed_arguments)
            for choice in completion.choices
            for call in choice.message.tool_calls
        ]

    assert calls(whole) == calls(streamed)
    assert {(each[1], type(each[3])) for each in calls(whole)} == {("tool_calls", Forecast)}

    # What the package parsed goes back as it is.
    message = streamed.choices[0].message
    results = [{"role": "tool", "tool_call_id": c.id, "content": "3"} for c in message.tool_calls]
    history = [*ASKED["messages"], message, *results]
    assert client.chat.completions.create(model="tiny", messages=history, max_tokens=1).choices


def test_a_tool_call_round_trip(services, tmp_path):
    """The model answers rightly only if the second prompt has just the length that it should."""
    question = "weather;user:Hi"
    call = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    script = [*ids(question)[1:], *ids(call), EOS]
    script += [EOS] * (len(ids(f"{question}assistant:{call}tool:Rain")) - 1 - len(script))
    model = models.scripted(tmp_path, [*script, *ids("It rains.")], template=TEMPLATES["tagged"])
    front = services.serve(model, model, http=True)
    create = openai.OpenAI(base_url=f"{front.url}/v1", api_key="unused").chat.completions.create
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]

    messages = list(ASKED["messages"])
    (first,) = create(model=model, messages=messages, tools=tools).choices
    (made,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert (made.function.name, json.loads(made.function.arguments)) == (
        "weather",
        {"city": "Oslo"},
    )

    messages += [first.message, {"role": "tool", "tool_call_id": made.id, "content": "Rain"}]
    (second,) = create(model=model, messages=messages, tools=tools).choices
    assert (second.finish_reason, second.message.content) == ("stop", "It rains.")
