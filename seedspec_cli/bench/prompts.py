"""The prompts to send, by task."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from seedspec.errors import SeedspecError
from seedspec_cli.text_files import read_lines

# Spec-Bench counts these categories together as one task.
_CONVERSATION = {
    "coding",
    "extraction",
    "humanities",
    "math",
    "reasoning",
    "roleplay",
    "stem",
    "writing",
}


@dataclass(frozen=True)
class BenchPrompt:
    task: str
    text: str


DEFAULT_PROMPTS = [
    BenchPrompt("prose", "Explain to a child why the moon seems to change its shape."),
    BenchPrompt("prose", "Write a letter asking a landlord to mend a leaking kitchen tap."),
    BenchPrompt("prose", "Tell a story about a lighthouse keeper who is afraid of gulls."),
    BenchPrompt("code", "Write a Python function that merges two sorted lists, with tests."),
    BenchPrompt("code", "Write a SQL query for each customer's latest order, and explain it."),
    BenchPrompt(
        "math", "A cyclist rides 45 km at 18 km/h, then 30 km at 12 km/h. Find the mean speed."
    ),
    BenchPrompt("math", "Show step by step that the sum of the first n odd numbers is n squared."),
    BenchPrompt("facts", "Compare three ways of storing energy for a power grid."),
]


def read_prompts(path: Path, per_task: int | None) -> list[BenchPrompt]:
    """Reads a file of prompts.

    One prompt a line. If the first is a JSON object, all are: with `prompt`, or with Spec-Bench's
    `turns` and `category`.
    """
    numbered = list(read_lines(path, "--prompts"))
    is_json = path.suffix in (".json", ".jsonl") or re.match(r'\[?\s*\{\s*"', numbered[0][1])
    by_task = defaultdict(list)
    for number, line in numbered:
        prompt = _from_json(line) if is_json else BenchPrompt("all", line)
        if prompt is None:
            raise SeedspecError(
                f"line {number} of --prompts is not a JSON object with text in `prompt` or `turns`"
            )
        by_task[prompt.task].append(prompt)
    return [prompt for prompts in by_task.values() for prompt in prompts[:per_task]]


def _from_json(line: str) -> BenchPrompt | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    match row:
        case {"turns": [str(text), *_]} | {"prompt": str(text)} if text:
            category = "all" if row.get("category") is None else str(row["category"])
            return BenchPrompt("conversation" if category in _CONVERSATION else category, text)
    return None
