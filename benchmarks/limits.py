"""Tries each of the gateway's limits just under it, and at ten times it.

python -m benchmarks.limits [ROW]...

Under a limit the reply must come, and past it a refusal that names it, within 2 seconds. Beside
each row a seeded stream must keep its bits, and /health must answer within 1 second. Each row has a
new gateway, whose peak resident size (Linux's VmHWM) must stay under 1 GB. A miss exits with 1.
"""

import resource
import time
from typing import Annotated

import typer

from benchmarks.limit_rows import ROWS
from benchmarks.limit_trial import Trial
from benchmarks.watched import Bench, Bystander

_HEALTH_SECONDS = 1.0
_COLUMNS = ["Row", "Limit", "Under, s", "Refusal, s", "/health, s", "Peak MB", ""]


def run_row(name: str, bench: Bench, bystander: Bystander) -> bool:
    """Prints a row of the table, and returns whether it passed."""
    row = ROWS[name]
    with bench.gateway(row.open_files) as gateway:
        trial = Trial(gateway)
        with bystander.watching(gateway) as seen:
            try:
                row.run(trial)
            except Exception as error:
                trial.misses.append(f"{type(error).__name__}: {error}")
        peak = gateway.peak_mb
    misses = trial.misses[:3] + [f"beside it: {seen.fault}"] * bool(seen.fault)
    misses += ["/health was slow"] * (seen.slowest_health > _HEALTH_SECONDS)
    misses += [f"over {row.most_mb} MB"] * (peak > row.most_mb)
    seconds = (trial.slowest_reply, trial.slowest_refusal, seen.slowest_health)
    figures = [*(f"{it:.2f}" if it else "" for it in seconds), f"{peak:.0f}"]
    verdict = f"MISS: {'; '.join(misses)}" if misses else "ok"
    print("|", " | ".join([name, row.limit, *figures, verdict]), "|", flush=True)
    return not misses


def main(rows: Annotated[list[str] | None, typer.Argument(help=", ".join(ROWS))] = None) -> None:
    if unknown := set(rows or ()) - ROWS.keys():
        raise typer.BadParameter(f"no row is named {min(unknown)!r}; there are {', '.join(ROWS)}")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    start, bystander = time.monotonic(), Bystander()
    print("|", " | ".join(_COLUMNS), "|\n" + "|---" * len(_COLUMNS) + "|")
    with Bench() as bench:
        passed = [run_row(name, bench, bystander) for name in rows or ROWS]
    print(f"\n{sum(passed)} of {len(passed)} rows passed, in {time.monotonic() - start:.0f} s")
    raise typer.Exit(not all(passed))


if __name__ == "__main__":
    typer.run(main)
