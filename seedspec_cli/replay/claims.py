"""Finds the receipts in a file, and holds the replies around them to them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seedspec import InvalidRequestError
from seedspec.transport.strict_json import parse_object
from seedspec_cli.replay.differences import NotComparableError, differences
from seedspec_cli.replay.records import split_records
from seedspec_cli.text_files import read_pieces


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

    A record is a receipt, a reply with one, an object whose `choices` are such replies, or an
    event whose `response` is one.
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
        case {"type": str(), "response": dict() as response}:
            yield _claim_of(place, response, response)
        case _:
            yield _claim_of(place, record, record)


def _claim_of(place: str, record: dict[str, Any], reply: Any) -> Claim:
    """Returns a reply's receipt, with any field in which the reply differs from it."""
    if not (isinstance(reply, dict) and isinstance(receipt := reply.get("receipt"), dict)):
        return Claim(place, problem="it has no receipt")
    try:
        return Claim(place, receipt, mismatch=next(differences(record, reply, receipt), ""))
    except NotComparableError as error:
        return Claim(place, problem=f"{error}; audit the receipt alone")
    except (LookupError, TypeError, AttributeError):
        return Claim(place, problem="the reply around its receipt is malformed")
