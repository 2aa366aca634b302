"""The input. A line is a body of either of the HTTP routes, and is read by the same code."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from google.protobuf.json_format import MessageToDict

from gateway.fronts.http.requests import Translation, translate_chat, translate_completion
from gateway.validation.parameters import check_sampling, check_stops
from seedspec import InvalidRequestError, Message, Parameters, SeedspecError
from seedspec.model.fingerprint import digest
from seedspec.parameters import PARAMETERS
from seedspec.transport import api_messages
from seedspec.transport.strict_json import parse_object
from seedspec_cli.text_files import read_lines

_LABELS = ("id", "custom_id", "metadata")  # they are the user's, and go into the row as they are
_MOST_NAMED = 10


@dataclass(frozen=True)
class Job:
    number: int  # of its line, for people
    index: int  # among the lines that are not blank
    labels: dict[str, Any]
    request: Translation
    digest: str  # of all that it asks for, however that was spelt


def read_jobs(path: Path, defaults: Parameters, opening: list[Message] | None) -> list[Job]:
    """Reads the input file's requests.

    With `opening`, each `prompt` is a user's message after those. Nothing runs unless every line
    can be read.
    """
    _check_ranges(defaults)  # or every line would be blamed for a flag
    jobs, problems = [], []
    for index, (number, text) in enumerate(read_lines(path, "--input")):
        try:
            jobs.append(_read_job(number, index, text, defaults, opening))
        except InvalidRequestError as error:
            problems.append(f"line {number} of --input: {error if error.field else error.problem}")
    if (more := len(problems) - _MOST_NAMED) > 0:
        problems[_MOST_NAMED:] = [f"and {more} more"]
    if problems:
        raise SeedspecError("\n".join(problems))
    return jobs


def _read_job(
    number: int, index: int, text: str, defaults: Parameters, opening: list[Message] | None
) -> Job:
    body = parse_object(text, "")
    labels = {name: body.pop(name) for name in _LABELS if name in body}
    if isinstance(body.get("body"), dict) and body.keys() <= {"body", "method", "url"}:
        body = body["body"]  # as in the input of OpenAI's Batch API
    request = _translate(body, opening)
    given = {name: value for name, value in request.parameters.items() if value is not None}
    parameters = cast(Parameters, {**defaults, **given})
    if body.get("logprobs") is False:
        parameters["logprobs"] = None
    try:
        _check_ranges(parameters)
        prompts = [
            api_messages.encode_prompt(it, f"prompts[{i}]") for i, it in enumerate(request.prompts)
        ]
        asked = list(map(MessageToDict, [*prompts, api_messages.encode_parameters(parameters)]))
    except InvalidRequestError as error:
        raise request.rename(error) from error
    request = replace(request, parameters=parameters)
    return Job(number, index, labels, request, digest([labels, asked]))


def _check_ranges(parameters: Parameters) -> None:
    """Makes those of the gateway's checks that need no model."""
    check_sampling(parameters, vocab_size=2**32)
    check_stops(parameters.get("stop"))
    for parameter in PARAMETERS.values():
        parameter.value_in(parameters)
    if parameters.get("return_origins"):
        raise InvalidRequestError("return_origins", "varies with load, so no row may hold it")


def _translate(body: dict[str, Any], opening: list[Message] | None) -> Translation:
    if body.get("messages") is not None:
        return translate_chat(body)
    if body.get("prompt") is None:
        raise InvalidRequestError("", "has neither `prompt` nor `messages`")
    if opening is None:
        return translate_completion({"max_tokens": None, **body})  # as many as fit, and not 16
    if not isinstance(text := body.pop("prompt"), str):
        raise InvalidRequestError("prompt", "must be text, with --chat")
    if type(body.get("logprobs")) is int:
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    return translate_chat({**body, "messages": [*opening, Message(role="user", content=text)]})
