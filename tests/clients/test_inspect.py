import json

import pytest

from tests.clients.harness import SMOLLM2, recipe
from tests.support.http import CHAT, Http

QUESTION = "What is the capital of France?"
ASKED = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 12}
TASK = f"""
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import GenerateConfig
from inspect_ai.scorer import includes


@task
def capital():
    config = GenerateConfig(temperature=0, max_tokens=12)
    return Task([Sample({QUESTION!r}, target="Paris")], scorer=includes(), config=config)
"""


def content_of(url, **changes):
    return Http(url).post(CHAT, **{**ASKED, **changes})["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("provider", "variables"),
    [
        ("vllm", "VLLM_BASE_URL"),
        ("openai-api/own", "OWN_API_KEY=unused OWN_BASE_URL"),
        ("openai", "OPENAI_API_KEY=unused OPENAI_BASE_URL"),
    ],
)
def test_an_eval(environment, smollm2, tmp_path, provider, variables):
    (tmp_path / "task.py").write_text(TASK)
    command = recipe("Inspect", smollm2).replace("vllm/", f"{provider}/")
    command = command.replace("VLLM_BASE_URL", variables).rstrip()
    environment("inspect").shell(f"{command} --log-format json --display none")
    log = json.loads(next(tmp_path.glob("logs/*_capital_*.json")).read_text())
    assert log["status"] == "success", log["error"]
    (sample,) = log["samples"]
    assert sample["output"]["completion"] == content_of(smollm2)
    assert sample["scores"]["includes"]["value"] == "C"
    (call,) = [event["call"] for event in sample["events"] if event["event"] == "model"]
    assert call["response"]["object"] == ("response" if provider == "openai" else "chat.completion")


def ask_as_of_vllm(name, url, question):
    import asyncio

    from inspect_ai.model import ChatMessageAssistant, ChatMessageUser, GenerateConfig, get_model

    async def main():
        config = GenerateConfig(temperature=0, max_tokens=12)
        model = get_model(f"vllm/{name}", base_url=f"{url}/v1", config=config)
        scored = await model.generate(question, config=GenerateConfig(prompt_logprobs=1))
        begun = [ChatMessageUser(content=question), ChatMessageAssistant(content="It is")]
        return {
            "logprobs": [it.logprob for it in scored.choices[0].prompt_logprobs.content],
            "continued": (await model.generate(begun)).completion,
            "too_long": (await model.generate("a " * 9000)).stop_reason,
        }

    return asyncio.run(main())


def test_prompt_logprobs_a_begun_answer_and_a_long_prompt(environment, smollm2):
    got = environment("inspect").call(ask_as_of_vllm, SMOLLM2, smollm2, QUESTION)
    _, *scores = Http(smollm2).post(CHAT, **ASKED, prompt_logprobs=0)["prompt_logprobs"]
    assert got["logprobs"] == [own["logprob"] for each in scores for own in each.values()]
    begun = [*ASKED["messages"], {"role": "assistant", "content": "It is"}]
    assert got["continued"] == content_of(smollm2, messages=begun, continue_final_message=True)
    assert got["too_long"] == "model_length"
