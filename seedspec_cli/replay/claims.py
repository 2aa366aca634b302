"""Finds the receipts in a file, and holds the replies around them to them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seedspec import InvalidRequestError
from seedspec.transport.strict_json import parse_object
from seedspec_cli.replay.records import split_records
from seedspec_cli.text_files import read_pieces

_IN_PIECES = ("text", "token_ids", "logprobs", "tool_calls")  # a last chunk has only their ends


@dataclass(frozen=True)
class Claim:
    place: str
    receipt: Any = None
    problem: str = ""  # why it can't be audited
    mismatch: str = ""  # the field in which the reply around it differs from it


def read_claims(path: Path) -> Iterator[Claim]:
    """Yields a file's claims. It is read as they are needed, since a gateway's may be long."""
    return claims_in(read_pieces(path, "the file of receipts"))


def claims_in(pieces: Iterable[str]) -> Iterator[Claim]:
    for record in split_records(pieces):
        if record.problem:
            yield Claim(record.place, problem=f"it {record.problem}")
        else:
            yield from _claims_of_record(record.place, record.text)


def _claims_of_record(place: str, text: str) -> Iterator[Claim]:
    """Yields a record's claims.

    A record is a receipt, a reply with one, or an object whose `choices` are such replies.
    """
    try:
        record = parse_object(text, "")
    except InvalidRequestError as error:
        yield Claim(place, problem=str(error) if error.field else f"it {error.problem}")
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
    """Returns a reply's receipt, with any field in which the reply differs from it.

    Proving a receipt must not seem to prove other words beside it.
    """
    if not (isinstance(reply, dict) and isinstance(receipt := reply.get("receipt"), dict)):
        return Claim(place, problem="it has no receipt")
    is_completion = record.get("object") == "text_completion"
    is_chunk = "delta" in reply or (is_completion and not record.get("usage"))
    try:
        for name, shown in _shown(record, reply):
            recorded = receipt.get(name)
            if shown == recorded or (is_chunk and name in _IN_PIECES and _ends(recorded, shown)):
                continue
            if is_completion and name == "text" and _ends(shown, recorded):
                cause = (
                    "its text starts before its receipt's, as with echo; audit the receipt alone"
                )
                return Claim(place, problem=cause)
            return Claim(place, receipt, mismatch=name)
    except (LookupError, TypeError, AttributeError):
        return Claim(place, problem="the reply around its receipt is malformed")
    return Claim(place, receipt)


def _ends(whole: Any, part: Any) -> bool:
    return not part or bool(whole[-len(part) :] == part)


def _shown(record: dict[str, Any], reply: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields what an HTTP response or `seedspec generate` says, under the receipt's names."""
    for holder in (record, reply):
        for name in ("seed", "fingerprint", "system_fingerprint", "prompt_token_ids"):
            if name in holder:
                yield name.removeprefix("system_"), holder[name]
    messages = [reply[name] for name in ("message", "delta") if reply.get(name)]
    for holder in (reply, *messages):
        for name in ("text", "content"):
            if name in holder:
                yield "text", holder[name] or ""
    for name in ("token_ids", "finish_reason"):
        if name in reply:
            yield name, reply[name]
    calls = (call for holder in (reply, *messages) for call in holder.get("tool_calls") or ())
    functions = (call.get("function", call) for call in calls)
    yield "tool_calls", [{"name": it["name"], "arguments": it["arguments"]} for it in functions]
    match reply.get("logprobs"):
        case {"token_logprobs": values}:
            yield "logprobs", values
        case {"content": [_, *_] as entries} | ([_, *_] as entries):
            yield "logprobs", [entry["logprob"] for entry in entries]
