"""`seedspec replay`: audits receipts."""

import json
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

import grpc
import typer

from seedspec import Client, InvalidRequestError, RequestError, SeedspecError
from seedspec.errors import one_line
from seedspec.strict_json import parse_object
from seedspec_cli import options as opt
from seedspec_cli.display import progress_bar
from seedspec_cli.parallel import in_order
from seedspec_cli.retrying import is_about_the_request, patiently
from seedspec_cli.text_files import read_lines


@dataclass(frozen=True)
class Claim:
    place: str
    receipt: Any = None
    problem: str = ""  # why there is no receipt to audit
    mismatch: str = ""  # how the reply around it differs from it


@dataclass(frozen=True)
class Outcome:
    place: str
    status: Literal["proved", "failed", "not audited"]
    finding: str = ""
    proved_tokens: int = 0
    expected_token_id: int | None = None


def replay(
    file: Annotated[Path, typer.Argument(help="Receipts, or replies that carry them, as JSONL.")],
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
        audit = patiently(lambda: client.replay(claim.receipt, cache_salt=salt))
    except RequestError as error:
        if is_about_the_request(error) or error.code is grpc.StatusCode.FAILED_PRECONDITION:
            return Outcome(claim.place, "not audited", str(error))
        raise SeedspecError(f"{claim.place}: {error}") from error
    finding = audit.finding or claim.mismatch
    status: Literal["proved", "failed"] = "failed" if finding else "proved"
    return Outcome(claim.place, status, finding, audit.proved_tokens, audit.expected_token_id)


def read_claims(path: Path) -> Iterator[Claim]:
    """The file is read as it is needed, since a gateway's may be long."""
    lines = read_lines(path, "the file of receipts")
    first = next(lines)
    if first[1] == "{":  # indented, as jq leaves it
        yield from _claims_in(
            f"line {first[0]}", "".join(text for _, text in chain([first], lines))
        )
        return
    for number, text in chain([first], lines):
        yield from _claims_in(f"line {number}", text)


def _claims_in(place: str, text: str) -> Iterator[Claim]:
    """A line is a receipt, a reply with one, or an object whose `choices` are such replies."""
    try:
        record = parse_object(text, "it")
    except InvalidRequestError as error:
        yield Claim(place, problem=f"it {error.problem}")
        return
    match record:
        case {"receipt_version": _}:
            yield Claim(place, record)
        case {"choices": [_, *_] as choices}:
            for index, choice in enumerate(choices):
                own = f"{place}, choice {index}" if len(choices) > 1 else place
                yield _claim_of(own, record, choice)
        case _:
            yield _claim_of(place, record, record)


def _claim_of(place: str, record: dict[str, Any], reply: Any) -> Claim:
    match reply:
        case {"receipt": dict(receipt)}:
            return Claim(place, receipt, mismatch=_mismatch(record, reply, receipt))
    return Claim(place, problem="it has no receipt")


def _mismatch(record: dict[str, Any], reply: dict[str, Any], receipt: dict[str, Any]) -> str:
    """Proving a receipt must not seem to prove other words beside it."""
    is_completion = record.get("object") == "text_completion"
    if "delta" in reply or (is_completion and not record.get("usage")):
        return ""  # a stream's last chunk has only the reply's end
    shown = {"seed": record.get("seed"), "token_ids": reply.get("token_ids")}
    match reply.get("message") or reply:
        case {"tool_calls": [_, *_]}:
            pass  # a receipt's text still has them in it
        case {"text": str(text)} if is_completion and text.endswith(str(receipt.get("text"))):
            pass  # it may start with an echo of the prompt
        case {"text": text} | {"content": text}:
            shown["text"] = text
    for name, value in shown.items():
        if value is not None and value != receipt.get(name):
            return f"the receipt is proved, but the reply around it differs in {name}"
    return ""
