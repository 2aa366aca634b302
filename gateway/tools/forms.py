"""Puts a chat's messages and tools in the form that a template takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from gateway.tools.styles import CallStyle
from gateway.tools.writer import write_calls
from seedspec.errors import InvalidRequestError
from seedspec.model.fingerprint import digest
from seedspec.transport.strict_json import parse_object
from seedspec.types import Message, Tool, ToolCall

Ids = Literal["given", "nine", "named"]  # Mistral's have nine characters; Kimi's hold the name


@dataclass(frozen=True)
class Form:
    """How a template wants a chat. By default, that is as transformers documents it."""

    reasoning_key: str | None = "reasoning_content"  # None drops the thinking
    needs_reasoning: bool = False  # in each of the assistant's messages
    ids: Ids = "given"
    arguments_as_text: bool = False
    null_content: bool = False  # beside calls, in place of ""
    omits_content: bool = False  # beside calls
    one_call_a_turn: bool = False
    empty_reply: str = ""  # what stands for one
    fills_gaps: bool = False  # a tool's description and parameters, and a result's name
    calls_in_content: CallStyle | None = None

    def tools(self, tools: Sequence[Tool]) -> list[dict[str, Any]]:
        return [
            _function(name=it.name, description=it.description, parameters=it.parameters)
            for it in (map(_filled, tools) if self.fills_gaps else tools)
        ]

    def messages(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        shown, calls, count = [], dict[str, ToolCall](), 0  # the calls by their given ids
        for message in _one_call_a_turn(messages) if self.one_call_a_turn else messages:
            fields: dict[str, Any] = dict(message)
            if (given := message.get("tool_call_id")) is not None:
                answered = calls.get(given)
                fields["tool_call_id"] = answered.id if answered else self._id(given, "", count)
                if answered and self.fills_gaps:
                    fields.setdefault("name", answered.name)
            if "tool_calls" in message:
                made = []
                for call in message["tool_calls"]:
                    calls[call.id] = replace(call, id=self._id(call.id, call.name, count))
                    made.append(calls[call.id])
                    count += 1
                self._add_calls(fields, made)
            elif message["role"] == "assistant":
                fields["content"] = message["content"] or self.empty_reply
            reasoning = fields.pop("reasoning_content", None)
            is_needed = self.needs_reasoning and message["role"] == "assistant"
            if self.reasoning_key and (reasoning or is_needed):
                fields[self.reasoning_key] = reasoning or ""
            shown.append(fields)
        return shown

    def _id(self, given: str, name: str, number: int) -> str:
        if self.ids == "named":
            return f"functions.{name}:{number}"
        if self.ids == "nine" and not (len(given) == 9 and given.isalnum()):
            return digest(given)[:9]
        return given

    def _add_calls(self, fields: dict[str, Any], calls: list[ToolCall]) -> None:
        if style := self.calls_in_content:
            written = write_calls(style, [(it.name, _as_object(it.arguments)) for it in calls])
            fields["content"] = "\n".join(filter(None, [fields["content"], written]))
            del fields["tool_calls"]
            return
        convert = _as_text if self.arguments_as_text else _as_object
        fields["tool_calls"] = [
            {"id": it.id, **_function(name=it.name, arguments=convert(it.arguments))}
            for it in calls
        ]
        if self.omits_content or not fields["content"]:
            fields["content"] = None if self.null_content else ""


def _function(**fields: object) -> dict[str, object]:
    return {"type": "function", "function": {k: v for k, v in fields.items() if v is not None}}


def _filled(tool: Tool) -> Tool:
    schema = {"type": "object", "properties": {}, **(tool.parameters or {})}
    if isinstance(properties := schema["properties"], dict):
        schema["properties"] = {
            key: {**it, "description": it.get("description", "")} if isinstance(it, dict) else it
            for key, it in properties.items()
        }
    return replace(tool, description=tool.description or "", parameters=schema)


def _as_text(arguments: str) -> str:
    return arguments or "{}"


def _as_object(arguments: str) -> dict[str, Any]:
    """Returns a call's arguments. Text that is no JSON object is kept, as the one argument."""
    try:
        return parse_object(arguments or "{}", "arguments")
    except InvalidRequestError:
        return {"arguments": arguments}


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Gives each call a turn of its own, followed by its result."""
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        start = at
        while at < len(messages) and messages[at]["role"] == "tool":
            at += 1
        places = {call.id: index for index, call in enumerate(calls)}
        results: list[list[Message]] = [[] for _ in calls]
        for index, result in enumerate(messages[start:at]):
            in_order = min(index, len(calls) - 1)
            is_told = len(places) == len(calls)  # by its id
            place = places.get(result.get("tool_call_id", ""), in_order) if is_told else in_order
            results[place].append(result)
        for call, answers in zip(calls, results, strict=True):
            yield {**message, "tool_calls": [call]}
            yield from answers
            message = {"role": message["role"], "content": ""}
