"""OpenAI's `responses`, its Agents SDK and Anthropic's SDK, unpatched."""

import pytest

from tests.apis.scripts import ANSWER, QUESTION, THOUGHT, weather_model
from tests.clients.harness import SMOLLM2, recipe, serving
from tests.support.http import CHAT, Http

KEY = "sesame"


@pytest.fixture
def sdks(environment):
    return environment("sdks")


@pytest.fixture(scope="module")
def weather(tmp_path_factory):
    """The URL of a model named `weather`, which thinks, calls a tool, thinks and answers."""
    model = weather_model(tmp_path_factory.mktemp("weather"))
    flags = ["--reasoning-parser=auto", "--served-model-name=weather", f"--api-key={KEY}"]
    with serving(model, *flags) as url:
        yield url


def use_responses(url, model):
    from typing import Literal

    import openai
    import pydantic

    class Capital(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]

    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", _strict_response_validation=True)
    asked = {"model": model, "input": "What is the capital of France?", "temperature": 0}
    chat = client.chat.completions.create(
        model=model, messages=[{"role": "user", "content": asked["input"]}], temperature=0
    )
    whole = client.responses.create(**asked)
    with client.responses.stream(**asked) as stream:
        deltas = [it.delta for it in stream if it.type == "response.output_text.delta"]
        streamed = stream.get_final_response()
    try:
        client.responses.create(**asked, previous_response_id=whole.id)
    except openai.BadRequestError as error:
        refused = error.param
    texts = [chat.choices[0].message.content, whole.output_text, streamed.output_text]
    parsed = client.responses.parse(**asked, text_format=Capital).output_parsed
    return [*texts, "".join(deltas)], parsed.city, refused


def test_openais_responses(sdks, smollm2):
    texts, city, refused = sdks.call(use_responses, smollm2, SMOLLM2)
    assert len(set(texts)) == 1
    assert city == "Paris"
    assert "Paris" in texts[0]
    assert refused == "previous_response_id"


def run_agent(url, key, question):
    import asyncio

    import agents
    import openai

    cities = []

    @agents.function_tool
    def weather(city: str) -> str:
        """The weather in a city."""
        cities.append(city)
        return "Rain"

    async def run():
        client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key)
        model = agents.OpenAIResponsesModel("weather", client)
        agent = agents.Agent(name="Forecaster", model=model, tools=[weather])
        whole = await agents.Runner.run(agent, question)
        streamed = agents.Runner.run_streamed(agent, question)
        async for _ in streamed.stream_events():
            pass
        return [[it.final_output, [item.type for item in it.new_items]] for it in (whole, streamed)]

    agents.set_tracing_disabled(True)
    return asyncio.run(run()), cities


def test_openais_agents(sdks, weather):
    runs, cities = sdks.call(run_agent, weather, KEY, QUESTION)
    steps = ["reasoning", "tool_call", "tool_call_output", "reasoning", "message_output"]
    assert runs == [[ANSWER, [f"{step}_item" for step in steps]]] * 2
    assert cities == ["Oslo"] * 2


def use_messages(url, model):
    from typing import Literal

    import anthropic
    import pydantic

    class Capital(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]

    client = anthropic.Anthropic(base_url=url, api_key="unused", _strict_response_validation=True)
    question = {"role": "user", "content": "What is the capital of France?"}
    asked = {"model": model, "system": "Be brief.", "messages": [question]}
    greedy = {"max_tokens": 50, "extra_body": {"temperature": 0}}
    whole = client.messages.create(**asked, **greedy)
    with client.beta.messages.stream(**asked, **greedy) as stream:
        texts = [whole.content[0].text, "".join(stream.text_stream)]
        usage = stream.get_final_message().usage
    lengths = [it.input_tokens + it.cache_read_input_tokens for it in (whole.usage, usage)]
    lengths.append(client.messages.count_tokens(**asked).input_tokens)
    parsed = client.messages.parse(**asked, **greedy, output_format=Capital).parsed_output
    asked["messages"].append({"role": "assistant", "content": "Not Rome, but"})
    prefilled = client.messages.create(**asked, **greedy, stop_sequences=["."])
    return texts, lengths, parsed.city, [prefilled.content[0].text, prefilled.stop_sequence]


def test_anthropics_messages(sdks, smollm2):
    texts, lengths, city, (continued, stop) = sdks.call(use_messages, smollm2, SMOLLM2)
    assert len(set(texts)) == len(set(lengths)) == 1
    assert city == "Paris"
    assert "Paris" in texts[0]
    assert (continued[0], stop) == (" ", ".")


def run_tool_loop(url, key, question):
    import anthropic

    client = anthropic.Anthropic(base_url=url, api_key=key, _strict_response_validation=True)
    asked = {
        "model": "weather",
        "max_tokens": 90,
        "thinking": {"type": "enabled", "budget_tokens": 20},
        "tools": [{"name": "weather", "input_schema": {"type": "object"}}],
    }

    def streamed(**body):
        with client.messages.stream(**body) as stream:
            return stream.get_final_message()

    def loop(create):
        turns = [{"role": "user", "content": question}]
        first = create(messages=turns, **asked)
        thought, call = first.content
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}
        turns += [first.to_param(), {"role": "user", "content": [result]}]
        second = create(messages=turns, **asked)
        return thought.thinking, call.input, first.stop_reason, second.content[-1].text

    return loop(client.messages.create), loop(streamed)


def test_anthropics_tool_loop_with_thinking(sdks, weather):
    loops = sdks.call(run_tool_loop, weather, KEY, QUESTION)
    assert loops == [[THOUGHT, {"city": "Oslo"}, "tool_use", ANSWER]] * 2


def get_errors(url, key):
    import anthropic
    from anthropic.types import ErrorResponse

    def error_of(api_key=key, **changes):
        body = {"model": "weather", "max_tokens": 1, "messages": [{"role": "user", "content": "a"}]}
        try:
            anthropic.Anthropic(base_url=url, api_key=api_key).messages.create(**body | changes)
        except anthropic.APIStatusError as error:
            described = ErrorResponse.model_validate(error.body).error
            return type(error).__name__, described.type, described.message.partition(":")[0]

    return error_of("wrong"), error_of(model="claude"), error_of(max_tokens=1000)


def test_anthropics_error_classes(sdks, weather):
    assert sdks.call(get_errors, weather, KEY) == [
        ["AuthenticationError", "authentication_error", "the API key is wrong"],
        ["NotFoundError", "not_found_error", "model"],
        ["BadRequestError", "invalid_request_error", "max_tokens"],
    ]


def test_the_recipes(sdks, smollm2):
    def printed(heading):
        return sdks.run("python", "-c", recipe(heading, smollm2)).strip()

    messages = [{"role": "user", "content": "Name a planet."}]
    (choice,) = Http(smollm2).post(CHAT, messages=messages, seed=7, max_tokens=40)["choices"]
    said = choice["message"]["content"].strip()
    assert printed("The Responses API") == printed("Anthropic's SDK") == said
    assert "rain" in printed("The Agents SDK").lower()
