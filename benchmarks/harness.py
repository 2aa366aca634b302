"""lm-eval's `local-completions` against a running server, beside its own `hf` backend.

python -m benchmarks.harness --lm-eval PATH

lm-eval is no dependency of seedspec: install `lm-eval[api,hf]` anywhere, and name its command.
"""

import json
import random
import subprocess
import tempfile
from pathlib import Path
from statistics import fmean

import typer

from seedspec_cli.options import DEFAULT_HTTP_PORT, DEFAULT_MODEL

OPPOSITES = {
    "ancient": "modern",
    "brave": "cowardly",
    "expand": "contract",
    "generous": "stingy",
    "humble": "arrogant",
    "opaque": "transparent",
    "scarce": "plentiful",
    "shallow": "deep",
}


def questions() -> list[dict[str, object]]:
    """Returns forty questions, each with four choices."""
    rng = random.Random(0)
    drafts = [
        (f"What is the opposite of {word}?", answer, [*OPPOSITES.values()])
        for word, answer in OPPOSITES.items()
    ]
    for _ in range(16):
        a, b = rng.randint(12, 99), rng.randint(12, 99)
        for sign, result in (("+", a + b), ("*", a * b)):
            near = [str(result + step) for step in (-10, -2, -1, 1, 2, 10)]
            drafts.append((f"What is {a} {sign} {b}?", str(result), near))
    rows: list[dict[str, object]] = []
    for question, answer, others in drafts:
        choices = rng.sample([each for each in others if each != answer], 3)
        choices.insert(place := rng.randrange(4), answer)
        rows.append({"question": question, "choices": choices, "answer": place})
    return rows


def write_task(folder: Path) -> None:
    data = folder / "questions.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in questions()))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "quiz.yaml").write_text(json.dumps(task))


def evaluate(lm_eval: str, folder: Path, backend: str, settings: str) -> tuple[float, list[float]]:
    """Returns the accuracy, and each choice's log-likelihood."""
    output = Path(tempfile.mkdtemp(dir=folder))
    flags = {"model": backend, "model_args": settings, "tasks": "quiz", "device": "cpu"}
    flags |= {"include_path": str(folder), "output_path": str(output)}
    command = [lm_eval, "--log_samples", *(f"--{name}={value}" for name, value in flags.items())]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    (samples,) = output.rglob("samples_*.jsonl")
    rows = sorted(map(json.loads, samples.read_text().splitlines()), key=lambda row: row["doc_id"])
    values = [float(value) for row in rows for value, _ in row["filtered_resps"]]
    return fmean(row["acc"] for row in rows), values


def main(
    lm_eval: str = "lm_eval",
    model: str = DEFAULT_MODEL,
    url: str = f"http://127.0.0.1:{DEFAULT_HTTP_PORT}",
) -> None:
    served = f"model={model},base_url={url}/v1/completions,num_concurrent="
    runs = {
        "hf, fp32": ("hf", f"pretrained={model},dtype=float32"),
        "hf, bf16": ("hf", f"pretrained={model},dtype=bfloat16"),
        "seedspec, concurrency 1": ("local-completions", f"{served}1"),
        "seedspec, concurrency 8": ("local-completions", f"{served}8"),
    }
    with tempfile.TemporaryDirectory() as folder:
        write_task(Path(folder))
        results = {name: evaluate(lm_eval, Path(folder), *run) for name, run in runs.items()}
    (_, truth), _, alone, loaded = results.values()
    for name, (accuracy, values) in results.items():
        gaps = [abs(ours - theirs) for ours, theirs in zip(values, truth, strict=True)]
        print(
            f"{name}: accuracy {accuracy}; from fp32: mean {fmean(gaps):.4f}, max {max(gaps):.4f}"
        )
    print(f"all {len(truth)} log-likelihoods identical at concurrency 1 and 8: {alone == loaded}")


if __name__ == "__main__":
    typer.run(main)
