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
from seedspec.sampling import Acceptance
from seedspec_cli.bench.prompts import read_prompts
from seedspec_cli.launcher import Launcher
from seedspec_cli.options import DEFAULT_DRAFT, DEFAULT_MODEL


def accepted_by_round(
    client: Client, temperature: float, max_tokens: int, text: str, seed: int
) -> list[int]:
    """A stream has a piece for each round. The first has no draft, and the last may be cut."""
    pieces = client.stream(
        [Message(role="user", content=text)],
        seed=seed,
        temperature=temperature,
        max_tokens=max_tokens,
    )
    return [len(piece.token_ids) - 1 for piece in pieces][1:-1]


def ratio(pairs: Sequence[tuple[int, int]]) -> str:
    """Of the sums of (part, whole) over replies, with its standard error."""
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
        workers = [
            launcher.start("verify", model=model, port=0),
            # Under the coupled rule, a hit in its prefix cache would cost a round its draft.
            launcher.start("draft", draft=draft, port=0, no_prefix_cache=True),
        ]
        verifier, drafter = map(launcher.address_of, workers)
        flags = {
            "model": model,
            "verifier": verifier,
            "drafter": drafter,
            "grpc_port": 0,
            "http_port": 0,
        }
        start = partial(launcher.start, "gateway", num_draft_tokens=length, **flags)
        fronts = {rule: start(acceptance=rule) for rule in Acceptance}
        print(
            "| Temperature | Rule | Rounds | Accepted | Tokens in a round |\n|---|---|---|---|---|"
        )
        for rule, front in fronts.items():
            client = Client(launcher.address_of(front))
            for temperature in (0.0, 0.8, 1.0):
                count = partial(accepted_by_round, client, temperature, max_tokens)
                replies = list(pool.map(count, texts, range(len(texts))))
                judged = [(sum(it), sum(min(n + 1, length) for n in it)) for it in replies]
                committed = [(sum(it) + len(it), len(it)) for it in replies]
                cells = [temperature, rule, sum(map(len, replies)), ratio(judged), ratio(committed)]
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    typer.run(main)
