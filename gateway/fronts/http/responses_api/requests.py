"""From the body of /v1/responses to the equal chat."""

from collections.abc import Iterator
from functools import partial
from http import HTTPStatus
from itertools import pairwise

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from gateway.fronts.http import errors
from gateway.fronts.http.as_chat import ChatDraft, chat_call, chat_format, chat_tool, joined
from gateway.fronts.http.encoding import Nested
from gateway.fronts.http.responses_api.rendering import ResponseRenderer
from gateway.fronts.http.responses_api.schemas import (
    ENCRYPTED,
    LOGPROBS,
    NO_STATE,
    PLAIN,
    CallItem,
    Item,
    MessageItem,
    ObjectFormat,
    ReasoningItem,
    ResponsesBody,
    ResultItem,
    SchemaFormat,
)
from gateway.fronts.http.routes import Json, Route, Translation
from gateway.validation.shapes import read_as
from seedspec.errors import InvalidRequestError


def translate(data: Json) -> Translation:
    _check_needs_no_state(data)
    body = read_as(ResponsesBody, data)
    chat = ChatDraft(body, "input", "instructions")
    if isinstance(body.input, str):
        chat.add({"role": "user", "content": body.input}, -1)
        chat.names[f"messages[{len(chat.messages) - 1}]"] = "input"
    else:
        for place, items in _turns(body.input):
            chat.add(_message(items), place)

    choice = body.tool_choice
    chat.fields.update(
        tools=[
            chat_tool(
                it.name, description=it.description, parameters=it.parameters, strict=it.strict
            )
            for it in body.tools
        ],
        tool_choice=choice if isinstance(choice, str) else chat_tool(choice.name),
        parallel_tool_calls=body.parallel_tool_calls,
        logprobs=LOGPROBS in body.include or body.top_logprobs > 0,
        top_logprobs=body.top_logprobs,
        max_tokens=body.max_output_tokens,
    )
    chat.names["max_tokens"] = "max_output_tokens"
    chat.put("reasoning_effort", body.reasoning.effort, "reasoning.effort")
    match body.text.format:
        case SchemaFormat(definition=schema):
            chat.put("response_format", chat_format(schema), "text.format")
        case ObjectFormat():
            chat.put("response_format", {"type": "json_object"}, "text.format")
    return chat.translate(partial(ResponseRenderer, _echoed(body), ENCRYPTED in body.include))


async def refuse_stored(request: Request) -> Response:
    """Says that there is no earlier response to read or delete."""
    cause = f"no response is stored: {NO_STATE}"
    return await errors.respond(request, HTTPException(HTTPStatus.NOT_FOUND, cause))


RESPONSES = Route(
    path="/v1/responses",
    summary="Answer a conversation, in OpenAI's Responses API",
    body=ResponsesBody,
    operation="chat",
    id_prefix="resp_",
    translate=translate,
)


def _check_needs_no_state(data: Json) -> None:
    for name in ("previous_response_id", "conversation", "background"):
        if data.get(name):
            raise InvalidRequestError(name, f"is not supported: {NO_STATE}")
    items = data.get("input")
    for index, item in enumerate(items if isinstance(items, list) else ()):
        if isinstance(item, dict) and item.keys() == {"id"}:
            raise InvalidRequestError(f"input[{index}]", f"is an item_reference, and {NO_STATE}")


def _turns(items: list[Item]) -> Iterator[tuple[int, list[Item]]]:
    """Yields the items of each message of the chat, with the place of the first.

    One reply may be several items, of which no two in a row are messages.
    """
    starts = [
        place
        for place, item in enumerate(items)
        if not (place and _is_assistants(item) and _is_assistants(items[place - 1]))
        or item.type == items[place - 1].type == "message"
    ]
    for start, end in pairwise([*starts, len(items)]):
        yield start, items[start:end]


def _is_assistants(item: Item) -> bool:
    if isinstance(item, MessageItem):
        return item.role == "assistant"
    return not isinstance(item, ResultItem)


def _message(items: list[Item]) -> Json:
    match items[0]:
        case ResultItem(call_id=call_id, name=name, output=text):
            return {"role": "tool", "content": joined(text), "tool_call_id": call_id, "name": name}
        case MessageItem(role=role, content=text) if role != "assistant":
            return {"role": role, "content": joined(text)}
    thoughts = (_thinking(it) for it in items if isinstance(it, ReasoningItem))
    return {
        "role": "assistant",
        "reasoning_content": "".join(thoughts) or None,
        "content": "".join(joined(it.content) for it in items if isinstance(it, MessageItem)),
        "tool_calls": [
            chat_call(it.call_id, it.name, it.arguments) for it in items if isinstance(it, CallItem)
        ],
    }


def _thinking(item: ReasoningItem) -> str:
    if not item.content and item.encrypted_content.startswith(PLAIN):
        return item.encrypted_content.removeprefix(PLAIN)
    return joined(item.content or item.summary)


def _echoed(body: ResponsesBody) -> Json:
    """Returns what a response repeats of its request. Its schemas are the chat's, not copies."""
    choice, text_format = body.tool_choice, dict(body.text.format)
    if "definition" in text_format:
        text_format["schema"] = text_format.pop("definition")
    return {
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "temperature": body.temperature,
        "text": {"format": text_format},
        "tool_choice": choice if isinstance(choice, str) else dict(choice),
        "tools": Nested([dict(tool) for tool in body.tools]),
        "top_logprobs": body.top_logprobs,
        "top_p": body.top_p,
    }
