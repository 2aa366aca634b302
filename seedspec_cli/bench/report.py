"""The results as a table, and as a plot."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from rich.table import Table

from seedspec.errors import one_line


def table(rows: Sequence[Mapping[str, Any]]) -> Table:
    shown = Table(box=None)
    shown.add_column("server")
    for heading in (
        "streams",
        "total\ntokens/s",
        "÷ first server\n(range)",
        "decode\ntokens/s",
        "÷ first server\n(range)",
        "first token, ms\np50 p90 p99",
        "per token, ms\np50 p90 p99",
        "drafts\naccepted",
    ):
        shown.add_column(heading, justify="right")
    for row in rows:
        shown.add_row(
            one_line(row["name"]),
            str(row["concurrency"]),
            _median(row["throughput"]),
            _ratio(row["throughput_ratio"]),
            _median(row["decode_rate"]),
            _ratio(row["decode_ratio"]),
            _milliseconds(row["first_token_seconds"]),
            _milliseconds(row["seconds_per_token"]),
            "" if row["acceptance"] is None else f"{row['acceptance']:.0%}",
        )
    return shown


def task_table(rows: Sequence[Mapping[str, Any]]) -> Table:
    shown = Table("task", "server", box=None)
    for heading in ("streams", "decode tokens/s", "÷ first server (range)"):
        shown.add_column(heading, justify="right")
    for task, row in product(rows[0]["by_task"], rows):
        own = row["by_task"][task]
        figures = _median(own["decode_rate"]), _ratio(own["decode_ratio"])
        shown.add_row(one_line(task, 60), one_line(row["name"]), str(row["concurrency"]), *figures)
    return shown


def _median(spread: Mapping[str, float] | None) -> str:
    return f"{spread['median']:.1f}" if spread else ""


def _ratio(spread: Mapping[str, float] | None) -> str:
    return "{median:.2f} ({min:.2f}-{max:.2f})".format(**spread) if spread else ""


def _milliseconds(percentiles: Mapping[str, float] | None) -> str:
    return " ".join(f"{1000 * seconds:.0f}" for seconds in (percentiles or {}).values())


def plot(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    titles = {"throughput": "total tokens/s", "decode_rate": "tokens/s for each stream"}
    levels = sorted({row["concurrency"] for row in rows})
    for place, (name, title) in enumerate(titles.items(), 1):
        axes = figure.add_subplot(1, 2, place)
        for server in dict.fromkeys(row["name"] for row in rows):
            own = [row for row in rows if row["name"] == server and row[name]]
            x = [row["concurrency"] for row in own]
            middle, low, high = (
                [row[name][key] for row in own] for key in ("median", "min", "max")
            )
            axes.plot(x, middle, marker="o", label=one_line(server).replace("$", r"\$"))
            axes.fill_between(x, low, high, alpha=0.2)
        axes.set_xscale("log", base=2)
        axes.set_xticks(levels, [str(level) for level in levels])
        axes.set(xlabel="streams", title=title, ylim=(0, None))
    figure.axes[0].legend()
    figure.savefig(path, dpi=120)
