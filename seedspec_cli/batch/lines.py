"""One line of the input. It is a body of either HTTP route, and is read by the same code."""

import re
from dataclasses import dataclass, replace
from typing import Any, cast

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message as Encoded

from gateway.fronts.http.requests import Translation, translate_chat, translate_completion
from gateway.validation.parameters import check_sampling, check_stops
from seedspec import Chat, InvalidRequestError, Message, Parameters
from seedspec.errors import one_line
from seedspec.model.fingerprint import digest
from seedspec.parameters import PARAMETERS
from seedspec.transport import api_messages
from seedspec.transport.strict_json import parse_object

_LABELS = ("id", "custom_id", "metadata")  # they are the user's, and go into the row as they are
_ROUTE = re.compile(r"(?:^|/)(chat/)?completions/?(?:\?|$)")  # with any host, prefix or query
_IDLE = {"includeStopStrInOutput": False, "skipSpecialTokens": True}  # by their names in JSON
_INTEGER_FIELDS = {
    *(name for name, parameter in PARAMETERS.items() if parameter.type is int),
    *("best_of", "max_completion_tokens", "prompt", "stop_token_ids", "top_logprobs"),
    "allowed_token_ids",
}


@dataclass(frozen=True)
class Line:
    labels: dict[str, Any]
    request: Translation
    encoded: list[Encoded]  # its prompts, then its parameters

    @property
    def turns_thinking_off(self) -> bool:
        prompt = self.request.prompts[0]
        return isinstance(prompt, Chat) and prompt.reasoning_effort == "none"

    def digest(self, parses_reasoning: bool = False) -> str:
        """Returns a digest of all that it asks for, however that was spelt. Rows store it.

        It leaves out the values that ask for nothing, as the first release did.
        """
        *prompts, parameters = map(MessageToDict, self.encoded)
        parameters.pop("priority", None)  # it changes no row, so a run may resume with another
        idle = dict(_IDLE)
        if chat := prompts[0].get("chat"):
            if not chat.get("continueFinalMessage") and chat.get("addGenerationPrompt"):
                del chat["addGenerationPrompt"]
            if self.turns_thinking_off and not parses_reasoning:
                del chat["reasoningEffort"]
        else:
            idle["addSpecialTokens"] = True
        parameters = {name: it for name, it in parameters.items() if it is not idle.get(name)}
        return digest([self.labels, [*prompts, parameters]])


def read_line(
    text: str, defaults: Parameters, opening: list[Message] | None, effort: str | None = None
) -> Line:
    """Reads a line, or raises InvalidRequestError.

    With `opening`, a `prompt` is a user's message after those. `effort` is a chat's default
    `reasoning_effort`.
    """
    if text.startswith("["):
        raise InvalidRequestError("", "must be a JSON object; `jq -c '.[]'` splits an array")
    body = parse_object(text, "")
    labels = {name: body.pop(name) for name in _LABELS if name in body}
    if isinstance(body.get("body"), dict):
        body = _unwrap(body, is_chat=opening is not None)
    for name in sorted(_INTEGER_FIELDS.intersection(body)):
        body[name] = _as_integers(body[name], name)
    if opening is None and body.get("messages") is None:
        defaults = {**defaults, "thinking_token_budget": None}  # only a chat thinks
    elif effort is not None and body.get("reasoning_effort") is None:
        body["reasoning_effort"] = effort
    request = _translate(body, opening)
    given = {
        name: value
        for source in (defaults, request.parameters)
        for name, value in source.items()
        if value is not None
    }
    if body.get("logprobs") is False:
        given.pop("logprobs", None)
    parameters = cast(Parameters, given)
    # The model stays out of the digest, as in the first release. A row's fingerprint tells it.
    default_model = parameters.pop("model", None)
    if request.model is None:
        request = replace(request, model=default_model)
    try:
        check_ranges(parameters)
        encoded: list[Encoded] = [
            api_messages.encode_prompt(it, f"prompts[{i}]") for i, it in enumerate(request.prompts)
        ]
        encoded.append(api_messages.encode_parameters(parameters))
    except InvalidRequestError as error:
        raise request.rename(error) from error
    return Line(labels, replace(request, parameters=parameters), encoded)


def check_ranges(parameters: Parameters) -> None:
    """Makes those of the gateway's checks that need no model."""
    for name in parameters:
        PARAMETERS[name].value_in(parameters)
    if parameters.get("logit_bias"):  # the table's bounds cover the rest of the sampling
        check_sampling(parameters, vocab_size=2**32)
    check_stops(parameters.get("stop"))
    if parameters.get("return_origins"):
        raise InvalidRequestError("return_origins", "varies with load, so no row may hold it")
    if parameters.get("return_sampling_mask"):
        raise InvalidRequestError("return_sampling_mask", "has no place in a row")


def _unwrap(line: dict[str, Any], is_chat: bool) -> dict[str, Any]:
    """Returns the body of a line for OpenAI's Batch API, if its method and route agree with it."""
    body: dict[str, Any] = line["body"]
    if unknown := line.keys() - {"body", "method", "url"}:
        raise InvalidRequestError(one_line(min(unknown), 100), "is not supported beside `body`")
    if (method := line.get("method")) and str(method).strip().upper() != "POST":
        raise InvalidRequestError("method", f"must be POST, not {one_line(repr(method), 40)}")
    if not (url := line.get("url")):
        return body
    if not (isinstance(url, str) and (route := _ROUTE.search(url.strip()))):
        problem = f"must be /v1/chat/completions or /v1/completions, not {one_line(repr(url), 80)}"
        raise InvalidRequestError("url", problem)
    has_messages = body.get("messages") is not None
    if route[1] and not (has_messages or is_chat):
        raise InvalidRequestError("url", "is the chat route, but the body has no `messages`")
    if has_messages and not route[1]:
        raise InvalidRequestError("url", "is the completions route, but the body has `messages`")
    return body


def _as_integers(value: Any, field: str) -> Any:
    """Returns the value with each whole float as an integer.

    pandas writes 7.0 for 7 in a column that has gaps. From 2**53 on, that may have changed it.
    """
    if isinstance(value, list):
        return [it if type(it) is int else _as_integers(it, field) for it in value]
    if not (isinstance(value, float) and value.is_integer()):
        return value
    if abs(value) >= 2**53:
        problem = f"{value!r} is too large to be exact as a float; write it as an integer"
        raise InvalidRequestError(field, problem)
    return int(value)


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
