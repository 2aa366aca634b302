"""The command: its flags, and its report."""

import json
import uuid
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import grpc
import typer

from seedspec import Client, RequestError, SeedspecError
from seedspec.errors import one_line
from seedspec_cli import options as opt
from seedspec_cli.display import progress_bar
from seedspec_cli.parallel import in_order
from seedspec_cli.replay.claims import Claim, read_claims
from seedspec_cli.retrying import is_about_the_request, retry_while_full

_OF_ONE_RECEIPT = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.INTERNAL)


@dataclass(frozen=True)
class Outcome:
    place: str
    status: Literal["proved", "failed", "not audited"]
    finding: str = ""
    proved_tokens: int = 0
    expected_token_id: int | None = None


def replay(
    file: Annotated[Path, typer.Argument(help="Receipts, or replies with them, as JSON(L).")],
    as_json: Annotated[bool, opt.flag("json", "Print a line of JSON for each receipt.")] = False,
    concurrency: opt.Concurrency = 8,
    host: opt.Host = opt.DEFAULT_HOST,
    grpc_port: opt.GrpcPort = opt.DEFAULT_GRPC_PORT,
    api_key: opt.ApiKey = None,
    tls_ca: opt.TlsCa = None,
) -> None:
    """Prove that a running server's model gave recorded replies, or name where it did not."""
    counts: Counter[str] = Counter()
    salt = uuid.uuid4().hex  # an audit trusts nothing that was cached before it
    with opt.connect(host, grpc_port, api_key, tls_ca) as client, progress_bar("receipts") as step:
        claims = read_claims(file)
        for outcome in in_order(lambda claim: _audit(client, claim, salt), claims, concurrency):
            counts[outcome.status] += 1
            counts["tokens"] += outcome.proved_tokens if outcome.status == "proved" else 0
            if as_json:
                print(json.dumps(vars(outcome)), flush=True)
            elif outcome.finding:
                print(f"{outcome.place}: {one_line(outcome.finding, 2000)}", flush=True)
            step()
    if not counts:
        raise SeedspecError(f"{str(file)!r} has no receipts")
    unproved = counts["failed"] + counts["not audited"]
    summary = f"{counts['proved']} of {counts['proved'] + unproved} receipts proved"
    if unproved:
        raise SeedspecError(
            f"{summary}, {counts['failed']} failed, {counts['not audited']} not audited"
        )
    if not as_json:
        print(f"{summary}: {counts['tokens']} tokens")


def _audit(client: Client, claim: Claim, salt: str) -> Outcome:
    if claim.problem:
        return Outcome(claim.place, "not audited", claim.problem)
    try:
        audit = retry_while_full(lambda: client.replay(claim.receipt, cache_salt=salt))
    except RequestError as error:
        if is_about_the_request(error) or error.code in _OF_ONE_RECEIPT:
            return Outcome(claim.place, "not audited", str(error))
        raise SeedspecError(f"{claim.place}: {one_line(error)}") from error
    finding = audit.finding
    if audit.proved and claim.mismatch:
        finding = f"the receipt is proved, but the reply around it differs in {claim.mismatch}"
    status: Literal["proved", "failed"] = "failed" if finding else "proved"
    return Outcome(claim.place, status, finding, audit.proved_tokens, audit.expected_token_id)
