"""Runs the jobs that have no row yet. A row depends on its job, the run seed and the model."""

import hashlib
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from gateway.validation.parameters import fresh_seed
from seedspec import Client, Completion, InvalidRequestError, ModelInfo, RequestError, SeedspecError
from seedspec.errors import UnknownModelError, one_line
from seedspec_cli.batch.lines import Job
from seedspec_cli.batch.rows import open_rows
from seedspec_cli.display import progress_bar
from seedspec_cli.parallel import in_order
from seedspec_cli.reply_json import reply_json
from seedspec_cli.retrying import is_about_the_request, retry_while_full

_RESUME = "run the same command to resume"


@dataclass
class _Tally:
    """What the rows so far say."""

    num_rows: int = 0
    run_seed: int | None = None
    refused: list[int] = field(default_factory=list)  # line numbers

    def add(self, job: Job, row: dict[str, Any]) -> None:
        self.num_rows += 1
        self.run_seed = row.get("run_seed", self.run_seed)
        self.refused += [job.number] * ("error" in row)


def seed_of(run_seed: int, index: int) -> int:
    """Returns a line's seed, by a published rule. It has 53 bits, as a gateway's fresh seeds do."""
    return int.from_bytes(hashlib.sha256(f"{run_seed}:{index}".encode()).digest()[:8]) >> 11


def run_batch(
    client: Client, jobs: Sequence[Job], output: Path, run_seed: int | None, concurrency: int
) -> None:
    model = client.model()
    for job in jobs:
        if (named := job.request.body.model) is not None and named != model.name:
            problem = UnknownModelError(named, model.name)
            raise SeedspecError(f"line {job.number} of --input: {problem}")

    with open_rows(output) as rows:
        tally = _check_stored(rows.stored(), jobs, run_seed, model)
        rows.cut_torn_row()
        num_stored, rest = tally.num_rows, jobs[tally.num_rows :]
        run_seed = next(it for it in (tally.run_seed, run_seed, fresh_seed()) if it is not None)
        send = partial(_row_of, client, run_seed, model)
        try:
            with progress_bar("rows", len(jobs), num_stored) as step:
                for job, row in zip(rest, in_order(send, rest, concurrency), strict=True):
                    rows.append(row)
                    tally.add(job, row)
                    if "error" in row:
                        _say(f"line {job.number} of --input: {one_line(row['error'])}")
                    step()
        except KeyboardInterrupt:
            _say(f"interrupted: {_RESUME}")
            raise

    facts = [f"{len(jobs)} rows", *[f"{num_stored} from before"] * bool(num_stored)]
    facts += [f"run seed {run_seed}"] * (tally.run_seed is not None)
    print(", ".join([*facts, model.fingerprint]), file=sys.stderr)
    if refused := tally.refused:
        raise SeedspecError(
            f"the server refused {len(refused)} of the lines, first line {refused[0]}; "
            "their rows have an `error`"
        )


def _check_stored(
    stored: Iterable[dict[str, Any]], jobs: Sequence[Job], run_seed: int | None, model: ModelInfo
) -> _Tally:
    """Tallies the stored rows, and refuses to resume unless this run would have written the
    same.
    """
    tally = _Tally()
    for index, row in enumerate(stored):
        if index == len(jobs):
            raise _cannot_resume(f"it has more rows than --input's {len(jobs)} lines")
        if (row.get("index"), row.get("request")) != (index, jobs[index].digest):
            raise _cannot_resume(
                f"its row {index + 1} is not of line {jobs[index].number} of --input, "
                "with these flags"
            )
        run_seed = row.get("run_seed") if run_seed is None else run_seed
        ours = {"run_seed": run_seed, "fingerprint": model.fingerprint}
        for name, value in {**ours, "context_length": model.context_length}.items():
            if row.get(name, value) != value:
                theirs = one_line(row[name], 40)
                raise _cannot_resume(f"its row {index + 1} has the {name} {theirs}, not {value}")
        tally.add(jobs[index], row)
    return tally


def _cannot_resume(cause: str) -> SeedspecError:
    return SeedspecError(f"cannot resume --output: {cause}; name a new file to start afresh")


def _row_of(client: Client, run_seed: int, model: ModelInfo, job: Job) -> dict[str, Any]:
    request, row = job.request, {"index": job.index, **job.labels}
    parameters = request.parameters.copy()
    if parameters.get("seed") is None:
        row["run_seed"], parameters["seed"] = run_seed, seed_of(run_seed, job.index)
    row |= {"seed": parameters["seed"], "request": job.digest, "fingerprint": model.fingerprint}
    context = {"context_length": model.context_length}  # for the rows that depend on it
    if parameters.get("max_tokens") is None or parameters.get("return_receipt"):
        row |= context
    try:
        replies = retry_while_full(lambda: client.generate_many(request.prompts, **parameters))
    except InvalidRequestError as error:
        return row | context | {"error": str(request.rename(error))}
    except RequestError as error:
        if is_about_the_request(error):
            return row | {"error": str(error)}
        raise SeedspecError(f"line {job.number} of --input: {error}; {_RESUME}") from error
    if (fingerprint := replies[0].fingerprint) != model.fingerprint:
        raise SeedspecError(f"the server changed from {model.fingerprint} to {fingerprint}")
    return row | {"choices": list(map(_choice_of, replies))}


def _choice_of(reply: Completion) -> dict[str, Any]:
    """Returns a reply's entry, without what the row has already or the counts that vary
    with load.
    """
    choice = reply_json(reply)
    del choice["seed"], choice["fingerprint"]
    choice["usage"] = {it: choice["usage"][it] for it in ("prompt_tokens", "completion_tokens")}
    return choice


def _say(message: str) -> None:
    print(f"seedspec: {message}", file=sys.stderr)
