import json

import pytest

from tests.clients.harness import recipe
from tests.support.http import COMPLETIONS, Http

CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": [*CAPITALS.values()],
        "doc_to_target": "index",
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{city}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 8, "temperature": 0},
        "metric_list": [{"metric": "exact_match"}],
    },
    "score": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "{{city}} is in {{country}}.",
        "metric_list": [{"metric": "word_perplexity"}],
    },
}


def test_three_kinds_of_task_with_the_remote_tokenizer(environment, smollm2, tmp_path):
    rows = [
        {"country": it, "city": city, "index": index}
        for index, (it, city) in enumerate(CAPITALS.items())
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"data_files": {"test": "rows.jsonl"}, "cache_dir": "cache"}
    shared = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    shared["doc_to_text"] = "The capital of {{country}} is"
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, **shared, **task}))
    tasks = f"{','.join(TASKS)} --include_path . --log_samples"
    environment("lm-eval").shell(recipe("lm-eval", smollm2).replace("lambada_openai", tasks))

    def first_responses(name):
        (samples,) = tmp_path.glob(f"results/*/samples_{name}_*.jsonl")
        return json.loads(samples.read_text().splitlines()[0])["filtered_resps"]

    def logprobs(prompt):
        body = Http(smollm2).post(COMPLETIONS, prompt=prompt, echo=True, logprobs=0, max_tokens=0)
        return body["choices"][0]["logprobs"]["token_logprobs"]

    (results,) = tmp_path.glob("results/*/results_*.json")
    assert json.loads(results.read_text())["results"]["choose"]["acc,none"] == 1
    assert [float(logprob) for logprob, _ in first_responses("choose")] == [
        logprobs(f"The capital of France is {city}")[-1] for city in CAPITALS.values()
    ]
    assert first_responses("write") == [" Paris"]
    whole = sum(logprobs("<|im_start|>Paris is in France.")[1:])
    assert float(first_responses("score")[0]) == pytest.approx(whole)
