"""How often each acceptance rule accepts a drafted token. It counts, so it needs no quiet machine.

python -m benchmarks.acceptance QUESTIONS.jsonl
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import typer

from seedspec import Client, Message
from seedspec.workers.sampling import Acceptance
from seedspec_cli.bench.prompts import read_prompts
from seedspec_cli.launcher import Launcher
from seedspec_cli.options import DEFAULT_DRAFT, DEFAULT_MODEL
from seedspec_cli.stack import Stack


def accepted_by_round(
    client: Client, temperature: float, max_tokens: int, text: str, seed: int
) -> list[int]:
    """Returns how many drafted tokens each round accepted.

    A stream has a piece for each round. The first has no draft, and the last may be cut.
    """
    pieces = client.stream(
        [Message(role="user", content=text)],
        seed=seed,
        temperature=temperature,
        max_tokens=max_tokens,
    )
    return [len(piece.token_ids) - 1 for piece in pieces][1:-1]


def ratio(pairs: Sequence[tuple[int, int]]) -> str:
    """Formats the ratio of the sums of (part, whole) over replies, with its standard error."""
    parts, wholes = map(sum, zip(*pairs, strict=True))
    mean = parts / wholes
    return (
        f"{mean:.3f} ± {math.hypot(*(part - mean * whole for part, whole in pairs)) / wholes:.3f}"
    )


def main(
    questions: Path,
    model: str = DEFAULT_MODEL,
    draft: str = DEFAULT_DRAFT,
    per_task: int = 8,
    max_tokens: int = 128,
    length: int = 4,
) -> None:
    texts = [prompt.text for prompt in read_prompts(questions, per_task)]
    with Launcher() as launcher, ThreadPoolExecutor(8) as pool:
        # Under the coupled rule, a hit in the drafter's prefix cache would cost a round its draft.
        stack = Stack(launcher, model, draft, no_prefix_cache=True)
        print(
            "| Temperature | Rule | Rounds | Accepted | Tokens in a round |\n|---|---|---|---|---|"
        )
        for rule in Acceptance:
            client = stack.client(num_draft_tokens=length, acceptance=rule)
            for temperature in (0.0, 0.8, 1.0):
                count = partial(accepted_by_round, client, temperature, max_tokens)
                replies = list(pool.map(count, texts, range(len(texts))))
                judged = [(sum(it), sum(min(n + 1, length) for n in it)) for it in replies]
                committed = [(sum(it) + len(it), len(it)) for it in replies]
                cells = [temperature, rule, sum(map(len, replies)), ratio(judged), ratio(committed)]
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    typer.run(main)
