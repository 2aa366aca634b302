"""Runs the jobs that have no row yet. A row depends on its job, the run seed and its policy."""

import hashlib
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from gateway.validation.parameters import fresh_seed
from seedspec import Client, Completion, InvalidRequestError, ModelInfo, RequestError, SeedspecError
from seedspec.errors import UnknownModelError, one_line
from seedspec_cli.batch.jobs import Job, Jobs
from seedspec_cli.batch.rows import open_rows
from seedspec_cli.display import progress_bar
from seedspec_cli.parallel import in_order
from seedspec_cli.reply_json import reply_json
from seedspec_cli.retrying import is_about_the_request, retry_while_full
from seedspec_cli.served import Served

_RESUME = "run the same command to resume"
_STEADY_COUNTS = ("prompt_tokens", "completion_tokens", "reasoning_tokens")


@dataclass
class _Tally:
    """What the rows so far say."""

    num_rows: int = 0
    run_seed: int | None = None
    num_refused: int = 0
    first_refused: int = 0  # its line's number

    def add(self, number: int, row: dict[str, Any]) -> None:
        self.num_rows += 1
        self.run_seed = row.get("run_seed", self.run_seed)
        if "error" in row:
            self.num_refused += 1
            self.first_refused = self.first_refused or number


def seed_of(run_seed: int, index: int) -> int:
    """Returns a line's seed, by a published rule. It has 53 bits, as a gateway's fresh seeds do."""
    return int.from_bytes(hashlib.sha256(f"{run_seed}:{index}".encode()).digest()[:8]) >> 11


def run_batch(
    client: Client, jobs: Jobs, output: Path, run_seed: int | None, concurrency: int
) -> None:
    served = Served(client)
    fingerprints = _fingerprints(jobs, served)
    for warning in jobs.warnings():
        _say(f"warning: {warning}")

    with open_rows(output) as rows:
        tally = _check_stored(rows.stored(), jobs, run_seed, served)
        rows.cut_torn_row()
        num_stored = tally.num_rows
        rest = jobs.starting_at(num_stored, _parses_reasoning(served.base))
        run_seed = next(it for it in (tally.run_seed, run_seed, fresh_seed()) if it is not None)
        row_of = partial(_row_of, client, run_seed, served)
        try:
            with progress_bar("rows", len(jobs), num_stored) as step:
                for number, row in in_order(lambda it: (it.number, row_of(it)), rest, concurrency):
                    rows.append(row)
                    tally.add(number, row)
                    if "error" in row:
                        _say(f"line {number} of --input: {one_line(row['error'])}")
                    step()
        except KeyboardInterrupt:
            _say(f"interrupted: {_RESUME}")
            raise

    facts = [f"{len(jobs)} rows", *[f"{num_stored} from before"] * bool(num_stored)]
    facts += [f"run seed {run_seed}"] * (tally.run_seed is not None)
    print(one_line(", ".join([*facts, *fingerprints])), file=sys.stderr)
    if tally.num_refused:
        raise SeedspecError(
            f"the server refused {tally.num_refused} of the lines, "
            f"first line {tally.first_refused}; their rows have an `error`"
        )


def _fingerprints(jobs: Jobs, served: Served) -> list[str]:
    """Returns those of the policies that the lines ask for, or raises if one is not served."""
    found = {}
    for number, name in jobs.distinct_models():
        try:
            model = served.named(name)
        except UnknownModelError as error:
            raise SeedspecError(f"line {number} of --input: {error}") from error
        found[model.name] = model.fingerprint + f" for {model.name}" * bool(model.parent)
    return [*found.values()] or [served.base.fingerprint]


def _check_stored(
    stored: Iterable[dict[str, Any]], jobs: Jobs, run_seed: int | None, served: Served
) -> _Tally:
    """Tallies the stored rows, and refuses to resume unless this run would have written the
    same.
    """
    tally, digests = _Tally(), jobs.digests(_parses_reasoning(served.base))
    models = map(served.named, jobs.models())
    with progress_bar("stored rows checked") as step:
        for index, row in enumerate(stored):
            if index == len(jobs):
                raise _cannot_resume(f"it has more rows than --input's {index} lines")
            (number, digest), model = next(digests), next(models)
            if (row.get("index"), row.get("request")) != (index, digest):
                raise _cannot_resume(
                    f"its row {index + 1} is not of line {number} of --input, with these flags"
                )
            run_seed = row.get("run_seed") if run_seed is None else run_seed
            ours = {"run_seed": run_seed, "fingerprint": model.fingerprint}
            for name, value in {**ours, "context_length": model.context_length}.items():
                if row.get(name, value) != value:
                    theirs = f"{name} {one_line(row[name], 40)}"
                    raise _cannot_resume(f"its row {index + 1} has the {theirs}, not {value}")
            tally.add(number, row)
            step()
    return tally


def _parses_reasoning(model: ModelInfo) -> bool:
    return "reasoning_parser" in model.fingerprint_parts


def _cannot_resume(cause: str) -> SeedspecError:
    return SeedspecError(f"cannot resume --output: {cause}; name a new file to start afresh")


def _row_of(client: Client, run_seed: int, served: Served, job: Job) -> dict[str, Any]:
    request, row = job.request, {"index": job.index, **job.labels}
    model, parameters = served.named(request.model), request.parameters.copy()
    parameters["model"] = request.model
    if parameters.get("seed") is None:
        row["run_seed"], parameters["seed"] = run_seed, seed_of(run_seed, job.index)
    row |= {"seed": parameters["seed"], "request": job.digest, "fingerprint": model.fingerprint}
    context = {"context_length": model.context_length}  # for the rows that depend on it
    max_tokens = parameters.get("max_tokens")
    is_fitted = parameters.get("truncate_prompt_tokens") == -1
    if max_tokens is None or is_fitted or parameters.get("return_receipt"):
        row |= context
    try:
        replies = retry_while_full(lambda: client.generate_many(request.prompts, **parameters))
    except RequestError as error:
        if not is_about_the_request(error):
            raise SeedspecError(
                f"line {job.number} of --input: {one_line(error)}; {_RESUME}"
            ) from error
        _require_unchanged(model, Served(client).named(request.model).fingerprint)
        if isinstance(error, InvalidRequestError):
            return row | context | {"error": str(request.rename(error))}
        return row | {"error": str(error)}
    _require_unchanged(model, replies[0].fingerprint)
    longest_prompt = max(reply.usage.prompt_tokens for reply in replies if reply.usage)
    if longest_prompt + (max_tokens or 0) > model.context_length:  # the server has clamped it
        row |= context
    return row | {"choices": [_choice_of(reply, row["seed"]) for reply in replies]}


def _require_unchanged(model: ModelInfo, fingerprint: str) -> None:
    """Stops a run whose policy has been updated, so that no file mixes the two."""
    if fingerprint != model.fingerprint:
        raise SeedspecError(
            f"the server changed from {model.fingerprint} to {fingerprint} for "
            f"{one_line(model.name)!r}; put that policy back to resume, or name a new file"
        )


def _choice_of(reply: Completion, seed: int) -> dict[str, Any]:
    """Returns a reply's entry, without what the row has already or the counts that vary
    with load.
    """
    choice = reply_json(reply)
    del choice["fingerprint"]
    if reply.seed == seed:  # else it was derived from the row's and the prompt
        del choice["seed"]
    choice["usage"] = {name: it for name, it in choice["usage"].items() if name in _STEADY_COUNTS}
    return choice


def _say(message: str) -> None:
    print(f"seedspec: {message}", file=sys.stderr)
