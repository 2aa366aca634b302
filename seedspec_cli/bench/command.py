"""The command: its flags, and the order of its runs."""

import importlib.util
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from seedspec.errors import SeedspecError, one_line
from seedspec.transport.strict_json import parse_object
from seedspec_cli import options as opt
from seedspec_cli.bench import report
from seedspec_cli.bench.figures import Run, summarize
from seedspec_cli.bench.prompts import DEFAULT_PROMPTS, BenchPrompt, read_prompts
from seedspec_cli.bench.timing import Sample, time_request
from seedspec_cli.display import progress_bar
from seedspec_cli.openai_server import Server
from seedspec_cli.parallel import in_order
from seedspec_cli.text_files import check_destination, write_json

_WARM_UP = BenchPrompt("", "Count to twenty.")


def bench(
    urls: Annotated[
        list[str] | None,
        typer.Argument(help="The servers, each a URL or NAME=URL.", show_default=opt.DEFAULT_URL),
    ] = None,
    models: Annotated[
        list[str] | None, opt.model_flag("The model to ask for. Repeat it to compare several.")
    ] = None,
    prompts: Annotated[
        Path | None, opt.flag("prompts", "A prompt a line, as text or as JSON.")
    ] = None,
    per_task: Annotated[int | None, opt.flag("per-task", "Use each task's first N.", min=1)] = None,
    concurrency: Annotated[str, opt.flag("concurrency", "Streams at once, such as 1,4,16.")] = "1",
    repeats: Annotated[int, opt.flag("repeats", "Turns for each server.", min=1)] = 3,
    max_tokens: Annotated[int, opt.flag("max-tokens", "The most in a reply.", min=1)] = 128,
    temperature: Annotated[float, opt.flag("temperature", "0 is greedy.")] = 0.0,
    warm: Annotated[bool, opt.flag("warm", "Let the servers use their prefix caches.")] = False,
    extra_body: opt.ExtraBody = "{}",
    output: Annotated[
        Path | None, opt.flag("output", "Write every figure and sample as JSON.")
    ] = None,
    plot: Annotated[Path | None, opt.flag("plot", "Write a .png, .svg or .pdf plot.")] = None,
    api_key: opt.ApiKey = None,
    tls_ca: opt.TlsCa = None,
) -> None:
    """Time OpenAI-compatible servers. They take turns, so that ratios come from one run."""
    levels = _parse_levels(concurrency)
    _check_destinations(output, plot)
    asked = read_prompts(prompts, per_task) if prompts else DEFAULT_PROMPTS
    settings = {"max_tokens": max_tokens, "temperature": temperature}
    settings |= parse_object(extra_body, "--extra-body")
    pairs = product(urls or [opt.DEFAULT_URL], models or [""])  # the first that each lists
    servers = [Server(url, model, api_key, tls_ca) for url, model in pairs]
    if models and len(models) > 1:
        for server in servers:
            server.name += f" {server.model}"

    runs = []
    total = len(servers) * repeats * sum(max(level, len(asked)) for level in levels)
    with progress_bar("requests", total) as step:
        for server in servers:
            time_request(
                server, _WARM_UP, {**settings, "max_tokens": min(max_tokens, 16)}, cold=True
            )
        for level, _, (place, server) in product(levels, range(repeats), enumerate(servers)):
            start = time.perf_counter()
            samples = _send_all(server, asked, settings, level, not warm, step)
            runs.append(Run(place, level, time.perf_counter() - start, samples))

    def turns(place: int, level: int) -> list[Run]:
        return [run for run in runs if (run.server, run.concurrency) == (place, level)]

    rows: list[dict[str, Any]] = [
        {
            "name": server.name,
            "url": server.url,
            "model": server.model,
            "concurrency": level,
            **summarize(turns(place, level), turns(0, level)),
        }
        for level, (place, server) in product(levels, enumerate(servers))
    ]
    console = Console(markup=False, highlight=False, emoji=False, width=140)
    console.print(report.table(rows))
    if len(rows[0]["by_task"]) > 1:
        console.print("", report.task_table(rows))
    if output:
        write_json(output, {"settings": settings, "results": rows, "runs": list(map(asdict, runs))})
    try:
        if plot:
            report.plot(rows, plot)
    except OSError as error:
        raise SeedspecError(f"cannot write the plot: {one_line(error)}") from error


def _parse_levels(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and 1 <= int(part) <= 4096 for part in parts):
        raise SeedspecError(f"--concurrency must be numbers from 1 to 4096, not {text!r}")
    return sorted(set(map(int, parts)))


def _check_destinations(output: Path | None, plot: Path | None) -> None:
    check_destination(output)
    check_destination(plot)
    if plot and plot.suffix not in (".png", ".svg", ".pdf"):
        raise SeedspecError("--plot must end in .png, .svg or .pdf")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise SeedspecError("--plot needs matplotlib, which is in seedspec's extra `plot`")


def _send_all(
    server: Server,
    prompts: Sequence[BenchPrompt],
    settings: Mapping[str, Any],
    streams: int,
    cold: bool,
    on_done: Callable[[], None],
) -> list[Sample]:
    """Times each prompt, and some again with other seeds if there are more streams than prompts."""

    def send(index: int) -> Sample:
        sample = time_request(
            server, prompts[index % len(prompts)], {"seed": index, **settings}, cold
        )
        on_done()
        return sample

    return list(in_order(send, range(max(streams, len(prompts))), streams))
