"""From a request's body to the gateway's prompts and parameters, and from its errors back."""

import datetime
import re
from functools import partial
from typing import Any, cast

from gateway.fronts.http.responses import ChatRenderer, ChoicesRenderer, CompletionRenderer, Options
from gateway.fronts.http.routes import Route
from gateway.fronts.http.routes import Translation as Translation
from gateway.fronts.http.schemas import (
    SHARED,
    ChatBody,
    ChatMessage,
    CompletionBody,
    Conversation,
    GenerationBody,
    SamplingFields,
    StreamOptions,
)
from gateway.validation.parameters import check_bias_keys, require
from gateway.validation.request import DecodedPrompt
from gateway.validation.shapes import read_as
from gateway.validation.sizes import check_json_size
from seedspec.errors import InvalidRequestError, one_line
from seedspec.parameters import Parameters
from seedspec.transport.strict_json import parse_object
from seedspec.types import Chat, Message, Tool, ToolCall

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's, on /v1/completions
_REQUEST_ID = re.compile(r"[!-~]{1,128}")
_LISTS = ("stop", "stop_token_ids", "allowed_token_ids", "bad_words")


def name_field(names: dict[str, str], num_prompts: int, field: str) -> str:
    """Names a field as a body with so many prompts did. `names` are its own for parameters."""
    field = re.sub(r"^prompts\[0\]\.chat\.", "", field)
    field = re.sub(r"\]\.(name|parameters|arguments)$", r"].function.\1", field)
    if match := re.match(r"prompts(\[\d+\])?", field):
        field = f"prompt{match[1] or ''}" if num_prompts > 1 else "prompt"
    return names.get(field, field)


def translate_completion(data: dict[str, Any]) -> Translation:
    body = read_as(CompletionBody, data)
    parameters, names = _shared(body)
    parameters.update({"logprobs": body.logprobs, "echo": body.echo})
    if "max_tokens" not in data:
        parameters["max_tokens"] = _DEFAULT_COMPLETION_TOKENS
    is_one = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
    prompts = cast(list[DecodedPrompt], [body.prompt] if is_one else body.prompt)
    return _translation(body, prompts, parameters, names, CompletionRenderer)


def translate_chat(data: dict[str, Any]) -> Translation:
    body = read_as(ChatBody, data)
    parameters, names = _shared(body)
    if body.max_completion_tokens is not None:
        if body.max_tokens not in (None, body.max_completion_tokens):
            raise InvalidRequestError("max_tokens", "differs from max_completion_tokens")
        parameters["max_tokens"] = body.max_completion_tokens
        names["max_tokens"] = "max_completion_tokens"
    if body.logprobs:
        parameters["logprobs"], names["logprobs"] = body.top_logprobs, "top_logprobs"
    elif body.top_logprobs:
        raise InvalidRequestError("top_logprobs", "needs logprobs to be true")
    return _translation(body, [chat_of(body, data)], parameters, names, ChatRenderer)


def chat_of(body: Conversation, data: dict[str, Any]) -> Chat:
    """Returns the chat of a body that was read from the data."""
    try:
        date = None if body.date is None else datetime.date.fromisoformat(body.date)
    except ValueError as error:
        raise InvalidRequestError("date", one_line(error)) from None
    if body.continue_final_message and data.get("add_generation_prompt"):
        raise InvalidRequestError(
            "continue_final_message", "cannot be combined with add_generation_prompt"
        )
    choice = body.tool_choice
    return Chat(
        messages=[_message(message, index) for index, message in enumerate(body.messages)],
        date=date,
        tools=[Tool(**vars(tool.function)) for tool in body.tools],
        tool_choice=choice if isinstance(choice, str) else Tool(choice.function.name),
        parallel_tool_calls=body.parallel_tool_calls,
        chat_template_kwargs=body.chat_template_kwargs,
        reasoning_effort=body.reasoning_effort,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
    )


COMPLETIONS = Route(
    path="/v1/completions",
    summary="Continue a prompt",
    body=CompletionBody,
    operation="text_completion",
    id_prefix="cmpl-",
    translate=translate_completion,
)
CHAT_COMPLETIONS = Route(
    path="/v1/chat/completions",
    summary="Answer a conversation",
    body=ChatBody,
    operation="chat",
    id_prefix="chatcmpl-",
    translate=translate_chat,
)


def _translation(
    body: GenerationBody,
    prompts: list[DecodedPrompt],
    parameters: Parameters,
    names: dict[str, str],
    renderer: type[ChoicesRenderer],
) -> Translation:
    options = options_of(body, body.stream_options, body.return_tokens_as_token_ids)
    return Translation(
        prompts=prompts,
        parameters=parameters,
        model=body.model,
        is_stream=body.stream,
        name_field=partial(name_field, names, len(prompts)),
        make_renderer=partial(renderer, options),
        request_id=check_request_id(body.request_id),
    )


def check_request_id(name: str | None) -> str | None:
    if name is not None:
        rule = "1 to 128 printable ASCII characters, with no spaces"
        require(bool(_REQUEST_ID.fullmatch(name)), "request_id", rule, repr(name[:40]))
    return name


def options_of(fields: SamplingFields, stream: StreamOptions, tokens_as_ids: bool) -> Options:
    return Options(
        include_usage=stream.include_usage,
        continuous_usage=stream.include_usage and stream.continuous_usage_stats,
        tokens_as_ids=tokens_as_ids,
        prompt_logprobs=fields.prompt_logprobs is not None,
        ignore_eos=bool(fields.ignore_eos),
    )


def _message(source: ChatMessage, index: int) -> Message:
    if source.content is None and source.role != "assistant":
        raise InvalidRequestError(f"messages[{index}].content", "is required")
    content = source.content or source.refusal or ""
    message = Message(
        role="system" if source.role == "developer" else source.role,
        content=content if isinstance(content, str) else "".join(part.text for part in content),
    )
    if thinking := source.reasoning or source.reasoning_content:
        message["reasoning_content"] = thinking
    if source.name is not None:
        message["name"] = source.name
    if source.tool_calls:
        message["tool_calls"] = [
            ToolCall(call.id, call.function.name, call.function.arguments)
            for call in source.tool_calls
        ]
    if source.tool_call_id is not None:
        message["tool_call_id"] = source.tool_call_id
    return message


def _shared(body: GenerationBody) -> tuple[Parameters, dict[str, str]]:
    if body.best_of not in (None, 1, body.n):
        raise InvalidRequestError("best_of", "is not supported, unless it equals n")
    return parameters_of(body)


def parameters_of(body: SamplingFields) -> tuple[Parameters, dict[str, str]]:
    """Returns the gateway's parameters, and the body's own names for those that have another."""
    parameters: dict[str, Any] = {name: getattr(body, name) for name in (*SHARED, *_LISTS)}
    parameters["logit_bias"] = check_bias_keys(body.logit_bias)

    formats = [each for each in _formats(body) if each[2] is not None and each[2] is not False]
    if len(formats) > 1:
        raise InvalidRequestError(formats[1][0], f"cannot be combined with {formats[0][0]}")
    for field, name, value in formats:
        parameters[name] = value
        if name == "json_schema" and isinstance(value, str):
            check_json_size([value], field)
            parameters[name] = parse_object(value, field)
    return cast(Parameters, parameters), {name: field for field, name, _ in formats}


def _formats(body: SamplingFields) -> list[tuple[str, str, Any]]:
    """Returns each way to ask for structured output: its field, the gateway's parameter, and its
    value.
    """
    outputs = body.structured_outputs
    structured: list[tuple[str, str, Any]] = [
        ("structured_outputs.json", "json_schema", outputs.json_schema),
        ("structured_outputs.json_object", "json_object", outputs.json_object),
        ("structured_outputs.regex", "regex", outputs.regex),
        ("structured_outputs.choice", "choice", outputs.choice),
        ("structured_outputs.grammar", "grammar", outputs.grammar),
    ]
    if not isinstance(body, GenerationBody):
        return structured
    asked = body.response_format
    if asked and (asked.type == "json_schema") != (asked.json_schema is not None):
        raise InvalidRequestError(
            "response_format.json_schema", "must be given if the type is json_schema, and only then"
        )
    return [
        ("response_format", "json_object", asked and asked.type == "json_object"),
        (
            "response_format",
            "json_schema",
            asked and asked.json_schema and asked.json_schema.definition,
        ),
        *structured,
        ("guided_json", "json_schema", body.guided_json),
        ("guided_regex", "regex", body.guided_regex),
        ("guided_choice", "choice", body.guided_choice),
        ("guided_grammar", "grammar", body.guided_grammar),
    ]
