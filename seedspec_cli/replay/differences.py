"""Holds a reply, in the shape of any route or of `seedspec generate`, to its receipt.

Proving a receipt must not seem to prove other words beside it. Each function yields the receipt's
names for the fields in which the reply differs.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from seedspec.workers.policies import ADAPTER_PART

Json: TypeAlias = Mapping[str, Any]

_IN_PIECES = ("text", "reasoning_content", "token_ids", "logprobs")  # a last chunk has their ends
_TEXTS = {
    **dict.fromkeys(("text", "content"), "text"),
    **dict.fromkeys(("reasoning_content", "reasoning"), "reasoning_content"),
}
_STOP_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "tool_use": "tool_calls",
}


class NotComparableError(Exception):
    """A sound reply may differ from its receipt in this way."""


def differences(record: Json, reply: Json, receipt: Json) -> Iterator[str]:
    """`reply` is one of the record's choices, or else the record itself.

    A malformed one raises LookupError, TypeError or AttributeError.
    """
    receipt = {"reasoning_content": "", **receipt}
    yield from _in_identity(record, reply, receipt)
    if reply.get("object") == "response":
        yield from _in_response(reply, receipt)
    elif reply.get("type") in ("message", "message_delta"):
        yield from _in_message(reply, receipt)
    else:
        yield from _in_choice(record, reply, receipt)


def _in_identity(record: Json, reply: Json, receipt: Json) -> Iterator[str]:
    seed = outer = receipt.get("seed")
    if reply is not record and "seed" in reply:  # it was derived from its prompt
        if "batch_version" in record:
            outer = receipt["parameters"].get("request_seed")
        elif reply.get("index"):
            outer = record.get("seed")  # a response has its first choice's
    if reply.get("seed", seed) != seed or record.get("seed", outer) != outer:
        yield "seed"
    is_adapted = ADAPTER_PART in receipt.get("fingerprint_parts", ())
    if is_adapted and record.get("model", receipt["model"]) != receipt["model"]:
        yield "model"
    for holder in (record, reply):
        for name in ("fingerprint", "system_fingerprint", "prompt_token_ids"):
            if name in holder and holder[name] != receipt.get(name.removeprefix("system_")):
                yield name.removeprefix("system_")


def _in_choice(record: Json, reply: Json, receipt: Json) -> Iterator[str]:
    is_completion = record.get("object") == "text_completion"
    # A completion's chunk has no usage or, with continuous_usage_stats, no details in it.
    has_details = "prompt_tokens_details" in (record.get("usage") or ())
    is_chunk = "delta" in reply or record.get("object") == "generate.chunk"
    is_chunk |= is_completion and not has_details
    holders = [reply, *(reply[name] for name in ("message", "delta") if reply.get(name))]
    for name, shown in _shown(reply, holders):
        recorded = receipt.get(name)
        if shown == recorded or (is_chunk and name in _IN_PIECES and _ends(recorded, shown)):
            continue
        if is_completion and name == "text" and _ends(shown, recorded):
            raise NotComparableError("its text starts before its receipt's, as with echo")
        yield name
    calls = [call for holder in holders for call in holder.get("tool_calls") or ()]
    if is_chunk:
        if not all(_ends_call(receipt["tool_calls"], call) for call in calls):
            yield "tool_calls"
    elif _calls(call.get("function", call) for call in calls) != receipt.get("tool_calls"):
        yield "tool_calls"


def _shown(reply: Json, holders: Iterable[Json]) -> Iterator[tuple[str, Any]]:
    """Yields what a choice says, but for its calls, under the receipt's names."""
    for holder in holders:
        yield from ((ours, holder[name] or "") for name, ours in _TEXTS.items() if name in holder)
    yield from ((name, reply[name]) for name in ("token_ids", "finish_reason") if name in reply)
    match reply.get("logprobs"):
        case {"token_logprobs": values}:
            yield "logprobs", values
        case {"content": [_, *_] as entries} | ([_, *_] as entries):
            yield "logprobs", [entry["logprob"] for entry in entries]


def _ends_call(recorded: list[Json], delta: Json) -> bool:
    """Returns whether a chunk's call is one of the receipt's, or the end of one."""
    function, index = delta.get("function", delta), delta.get("index", len(recorded) - 1)
    if not 0 <= index < len(recorded):
        return False
    if function.get("name"):
        return _calls([function]) == [recorded[index]]
    return _ends(recorded[index]["arguments"], function["arguments"])


def _in_response(response: Json, receipt: Json) -> Iterator[str]:
    """Compares a response of /v1/responses."""
    items = response["output"]
    thoughts, texts = (
        [
            part
            for item in _of_type(items, kind)
            for part in (*(item.get("summary") or ()), *item["content"])
        ]
        for kind in ("reasoning", "message")
    )
    shown = {
        "text": "".join(part["text"] for part in texts),
        "reasoning_content": "".join(part["text"] for part in thoughts),
        "tool_calls": _calls(_of_type(items, "function_call")),
        "token_ids": response.get("token_ids", receipt.get("token_ids")),
    }
    if logprobs := [entry["logprob"] for part in texts for entry in part.get("logprobs") or ()]:
        shown["logprobs"] = logprobs
    yield from (name for name, value in shown.items() if value != receipt.get(name))
    if response.get("output_text", shown["text"]) != shown["text"]:  # clients add it
        yield "text"
    if response["status"] != (
        "incomplete" if receipt["finish_reason"] == "length" else "completed"
    ):
        yield "finish_reason"


def _in_message(message: Json, receipt: Json) -> Iterator[str]:
    """Compares a response of /v1/messages, or the `message_delta` event that ends its stream."""
    shown = {
        "finish_reason": _STOP_REASONS.get(message.get("delta", message)["stop_reason"]),
        "token_ids": message.get("token_ids", receipt.get("token_ids")),
    }
    if (blocks := message.get("content")) is not None:
        shown["text"] = "".join(it["text"] for it in _of_type(blocks, "text"))
        shown["reasoning_content"] = "".join(it["thinking"] for it in _of_type(blocks, "thinking"))
    yield from (name for name, value in shown.items() if value != receipt.get(name))
    if blocks is not None:
        used = [(it["name"], _canonical(it["input"])) for it in _of_type(blocks, "tool_use")]
        if used != [(it["name"], _canonical(_input_of(it))) for it in receipt["tool_calls"]]:
            yield "tool_calls"


def _input_of(call: Json) -> object:
    try:
        return json.loads(call["arguments"])
    except (ValueError, RecursionError):
        raise NotComparableError("its receipt has a call whose arguments are not JSON") from None


def _canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True)  # unlike `==`, it tells true from 1


def _of_type(items: Iterable[Json], kind: str) -> list[Json]:
    return [item for item in items if item["type"] == kind]


def _calls(functions: Iterable[Json]) -> list[Json]:
    return [{"name": it["name"], "arguments": it["arguments"]} for it in functions]


def _ends(whole: Any, part: Any) -> bool:
    return not part or bool(whole[-len(part) :] == part)
