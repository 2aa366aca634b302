import json

import pytest

from tests.clients.harness import SMOLLM2, recipe, serving
from tests.support import models, thinking
from tests.support.http import CHAT, Http
from tests.support.tokenizers import ids

PROVIDERS = ["hosted_vllm", "openai"]
TOKENIZER = thinking.tokenizer("<think>", "</think>")
CALL = '<tool_call>\n{"name": "w", "arguments": {"city": "Paris"}}\n</tool_call>'
FIRST_TURN = f"w;user:Hi<|end|>assistant:<think>Hmm</think>{CALL}"
SECOND_TURN = "tool:Snow<|end|>assistant:<think>So</think>Cold"


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """It thinks and calls. It answers only if its thinking and its call are sent back whole."""
    script = ids(f"{FIRST_TURN}</s>{SECOND_TURN}", TOKENIZER)[1:]
    text = {"tokenizer": TOKENIZER, "template": thinking.template()}
    model = models.scripted(tmp_path_factory.mktemp("thinker"), script, context=256, **text)
    with serving(model, "--reasoning-parser=auto", "--served-model-name=thinker") as url:
        yield url


def test_the_recipe(environment, smollm2):
    printed = environment("litellm").run("python", "-c", recipe("LiteLLM", smollm2))
    messages = [{"role": "user", "content": "Name a planet."}]
    (choice,) = Http(smollm2).post(CHAT, messages=messages, seed=7, max_tokens=20)["choices"]
    assert printed == choice["message"]["content"] + "\n"


def tool_loop(model, url, stream):
    import litellm

    messages = [{"role": "user", "content": "Hi"}]
    asked = {"model": model, "api_base": f"{url}/v1", "api_key": "unused", "stream": stream}

    def take_turn():
        tools = [{"type": "function", "function": {"name": "w"}}]
        reply = litellm.completion(messages=messages, tools=tools, **asked)
        reply = litellm.stream_chunk_builder(list(reply)) if stream else reply
        messages.append(reply.choices[0].message)
        return messages[-1].model_dump()

    first = take_turn()
    messages.append(
        {"role": "tool", "tool_call_id": first["tool_calls"][0]["id"], "content": "Snow"}
    )
    return first, take_turn()


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("stream", [False, True])
def test_its_own_message_is_sent_back(environment, thinker, provider, stream):
    first, second = environment("litellm").call(tool_loop, f"{provider}/thinker", thinker, stream)
    (call,) = first["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "Paris"}
    assert (first["reasoning_content"], second["reasoning_content"]) == ("Hmm", "So")
    assert second["content"] == "Cold"


def error_of_a_long_prompt(model, url):
    import litellm

    messages = [{"role": "user", "content": "a " * 9000}]
    try:
        litellm.completion(model, messages, api_base=f"{url}/v1", api_key="unused")
    except litellm.BadRequestError as error:
        return type(error).__name__


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_long_prompt_exceeds_the_context_window(environment, smollm2, provider):
    name = environment("litellm").call(error_of_a_long_prompt, f"{provider}/{SMOLLM2}", smollm2)
    assert name == "ContextWindowExceededError"
