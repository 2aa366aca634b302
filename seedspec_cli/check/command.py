"""The command: its flags, and its report."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from seedspec.errors import SeedspecError, one_line
from seedspec.transport.strict_json import parse_object
from seedspec_cli import options as opt
from seedspec_cli.check.checks import CHECKS, Trial, run_check
from seedspec_cli.check.results import Result
from seedspec_cli.check.subject import Route, Settings, Subject
from seedspec_cli.display import harmless, progress_bar
from seedspec_cli.openai_server import Server
from seedspec_cli.text_files import check_destination, write_json

_VARIED = {"messages", "prompt", "seed", "stream", "temperature"}
_MOST_SHOWN = 2  # of a check's findings. The JSON has them all.


def check(
    url: Annotated[str, typer.Argument(help="An OpenAI-compatible server.")] = opt.DEFAULT_URL,
    against: Annotated[
        str | None, opt.flag("against", "Another, whose replies must be the same.", metavar="URL")
    ] = None,
    model: Annotated[
        str | None, opt.flag("model", "The model to ask for.", show_default="the first listed")
    ] = None,
    against_model: Annotated[
        str | None, opt.flag("against-model", "The other's.", show_default="as --model")
    ] = None,
    route: Annotated[Route, opt.flag("route", "auto is chat, if the model has it.")] = Route.auto,
    max_tokens: Annotated[int, opt.flag("max-tokens", "The most in a reply.", min=2)] = 48,
    concurrency: Annotated[
        int, opt.flag("concurrency", "Requests at once, under load.", min=2, max=1024)
    ] = 8,
    only: Annotated[
        str | None, opt.flag("only", f"Some of {', '.join(CHECKS)}, with commas between.")
    ] = None,
    no_logprobs: Annotated[bool, opt.flag("no-logprobs", "Compare text alone.")] = False,
    extra_body: opt.ExtraBody = "{}",
    output: Annotated[Path | None, opt.flag("output", "Write all that was found as JSON.")] = None,
    api_key: opt.ApiKey = None,
    against_api_key: Annotated[
        str | None, opt.flag("against-api-key", "The key to send to --against.")
    ] = None,
    tls_ca: opt.TlsCa = None,
) -> None:
    """Test whether a server's replies repeat: alone, under load, cached, streamed and elsewhere."""
    names = _parse_names(only)
    check_destination(output)
    settings = Settings(route, max_tokens, not no_logprobs, _parse_extra_body(extra_body))

    results: dict[str, Result] = {}
    with progress_bar("requests") as step:
        subject, other = Subject(Server(url, model, api_key, tls_ca), settings, step), None
        if against:
            theirs = Server(against, against_model or model, against_api_key, tls_ca)
            other = Subject(theirs, subject.settings, step)
        servers = [_describe(each) for each in (subject, other) if each]
        for server in servers:
            print(one_line(", ".join(filter(None, server.values()))))
        print()
        for name, result in _run(names, Trial(subject, other, concurrency)):
            results[name] = result
            _show(name, result)

    counts = Counter(result.status for result in results.values())
    passed = bool(counts["passed"]) and not counts["failed"]
    if output:
        checks = [{"name": name, **asdict(result)} for name, result in results.items()]
        used = {**asdict(subject.settings), "concurrency": concurrency}
        write_json(
            output, {"passed": passed, "servers": servers, "settings": used, "checks": checks}
        )
    print(f"\n{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")
    if not passed:
        raise typer.Exit(1)


def _parse_names(only: str | None) -> list[str]:
    asked = {name.strip() for name in only.split(",")} if only else set(CHECKS)
    if unknown := asked - set(CHECKS):
        raise SeedspecError(f"--only: {min(unknown)!r} is not one of {', '.join(CHECKS)}")
    return [name for name in CHECKS if name in asked]


def _parse_extra_body(text: str) -> dict[str, Any]:
    fields = parse_object(text, "--extra-body")
    if taken := fields.keys() & _VARIED:
        raise SeedspecError(f"--extra-body: {min(taken)} is for the checks to set")
    return fields


def _describe(subject: Subject) -> dict[str, Any]:
    return {
        "url": subject.server.url,
        "model": subject.server.model,
        "route": subject.settings.route,
        "fingerprint": subject.fingerprint,
    }


def _run(names: Sequence[str], trial: Trial) -> Iterator[tuple[str, Result]]:
    """Runs the checks, and yields each one's name and result.

    What every check has had to leave out comes first, so that no pass seems to cover it.
    """
    subject, other = trial.subject, trial.other
    if cause := subject.no_seeds:
        yield "seeded", Result("skipped", f"only greedy replies are compared: {cause}")
    elif other and (cause := other.no_seeds):
        yield "seeded", Result("skipped", f"only --against's greedy replies are compared: {cause}")
    if cause := subject.no_logprobs:
        yield "logprobs", Result("skipped", f"only text is compared: {cause}")
    elif other and (cause := other.no_logprobs):
        yield "logprobs", Result("skipped", f"only --against's text is compared: {cause}")
    for name in names:
        yield name, run_check(name, trial)


def _show(name: str, result: Result) -> None:
    status = result.status.upper() if result.status == "failed" else result.status
    print(f"{name:11} {status:8} {harmless(result.summary)}", flush=True)
    for finding in result.findings[:_MOST_SHOWN]:
        print(f"    {finding.request.describe()}\n        {harmless(finding.problem)}", flush=True)
