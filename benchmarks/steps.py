"""What one step of a model costs on the CPU, by its rows and its context.

python -m benchmarks.steps [--model NAME] [--quantize int8]

These are the costs that the planner learns. SEEDSPEC_CPU_ISA chooses the path.
"""

import statistics
import time
from typing import Annotated

import typer

from seedspec.workers.sampling import Sampling
from seedspec_cli.options import DEFAULT_MODEL
from seedspec_engine.backends.interface import Segment
from seedspec_engine.loading import EngineConfig, load_engine

_LONGEST_DRAFT = 16  # a longer step is a chunk of prefill, and picks once


def main(
    model: str = DEFAULT_MODEL,
    quantize: str = "none",
    rows: Annotated[str, typer.Option(help="With commas between.")] = "1,2,4,6,8,12,16,128",
    contexts: Annotated[str, typer.Option(help="With commas between.")] = "64,2048",
    repeats: int = 5,
) -> None:
    counts, starts = ([*map(int, listed.split(","))] for listed in (rows, contexts))
    engine = load_engine(EngineConfig(model, quantize=quantize, device="cpu"), memory_share=0.5)
    table = range(engine.info.paging.table_size(max(starts) + max(counts)))
    sampling = Sampling(seed=0, temperature=0.8)

    def milliseconds(start: int, count: int) -> float:
        tokens = [token % engine.info.vocab_size for token in range(start, start + count)]
        picks = count if count <= _LONGEST_DRAFT else 1
        began = time.perf_counter()
        engine.backend.step([Segment(tokens, start, table, picks, sampling)])
        return 1000 * (time.perf_counter() - began)

    for start in range(0, max(starts), max(counts)):  # unwritten pages would all be one in memory
        milliseconds(start, max(counts))
    print("| Context |", " | ".join(map(str, counts)), "|\n" + "|---" * (1 + len(counts)) + "|")
    for start in starts:
        turns = [[milliseconds(start, count) for count in counts] for _ in range(repeats)]
        medians = (f"{statistics.median(own):.1f}" for own in zip(*turns, strict=True))
        print(f"| {start} |", " | ".join(medians), "|", flush=True)


if __name__ == "__main__":
    typer.run(main)
