"""Reads the two APIs' streams as their references say, checking the order of the events."""

from contextlib import closing

from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter
from pydantic_core import from_json

from tests.support.http import strict_json

RESPONSES, MESSAGES, COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
OPENAI_EVENT = TypeAdapter(ResponseStreamEvent)


def events_of(http, path, **body):
    with closing(http.send("POST", path, {**body, "stream": True})) as connection:
        return read_events(connection.getresponse())


def read_events(response):
    assert response.getheader("content-type").startswith("text/event-stream"), response.read()
    *texts, rest = response.read().decode("ascii").split("\n\n")
    events = [strict_json(text.partition("\ndata: ")[2]) for text in texts]
    assert [text.partition("\n")[0] for text in texts] == [f"event: {it['type']}" for it in events]
    assert rest == ""
    return events


def response_from(events):
    """Returns the last event's response, whose output must be what the deltas add up to."""
    for event in events:
        OPENAI_EVENT.validate_python(event, strict=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    created, in_progress, *middle, last = events
    assert (created["type"], in_progress["type"]) == ("response.created", "response.in_progress")
    assert (created["response"]["status"], created["response"]["output"]) == ("in_progress", [])
    output, item, part = [], None, None
    for event in middle:
        assert event["output_index"] == len(output)
        assert "item_id" not in event or event["item_id"] == item["id"]
        match event["type"].split(".")[1:]:
            case ["output_item", "added"]:
                assert item is None
                item = event["item"]
            case ["content_part", "added"]:
                item["content"].append(part := event["part"])
            case ["function_call_arguments", "delta"]:
                item["arguments"] += event["delta"]
            case ["function_call_arguments", "done"]:
                assert event["arguments"] == item["arguments"]
            case ["output_text" | "reasoning_text" as kind, "delta"]:
                assert kind == part["type"]
                part["text"] += event["delta"]
                part.get("logprobs", []).extend(event.get("logprobs", []))
            case ["output_text" | "reasoning_text", "done"]:
                assert (event["text"], event.get("logprobs")) == (
                    part["text"],
                    part.get("logprobs"),
                )
            case ["content_part", "done"]:
                assert event["part"] == part
            case ending:
                assert ending == ["output_item", "done"]
                late = dict.fromkeys(["status", "encrypted_content"])
                assert event["item"] | late == item | late
                output.append(event["item"])
                item = None
    response = last["response"]
    assert (item, response["output"]) == (None, output)
    assert last["type"] == f"response.{response['status']}"
    return response


def message_from(events):
    """Returns the message that the events add up to."""
    start, *middle, ending, stop = events
    kinds = [event["type"] for event in (start, ending, stop)]
    assert kinds == ["message_start", "message_delta", "message_stop"]
    message, block, arguments = start["message"], None, ""
    for event in middle:
        assert event["index"] == len(message["content"])
        match event:
            case {"type": "content_block_start"}:
                assert block is None
                block, arguments = event["content_block"], ""
            case {"delta": {"type": "input_json_delta", "partial_json": more}}:
                arguments += more
                block["input"] = from_json(arguments, allow_partial=True)  # as the SDK does
            case {"delta": {"type": kind}}:
                name = kind.removesuffix("_delta")
                block[name] += event["delta"][name]
            case _:
                assert event["type"] == "content_block_stop"
                message["content"].append(block)
                block = None
    assert block is None
    extras = {name: it for name, it in ending.items() if name not in ("type", "delta")}
    return message | ending["delta"] | extras
