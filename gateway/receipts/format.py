"""The stored format. docs/receipts.md describes each field.

Users keep receipts for years: a change here needs a new version, and `parse` must go on reading
every earlier one.
"""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict, create_model

from gateway.validation.shapes import Items, read_as
from seedspec.errors import InvalidRequestError, one_line
from seedspec.parameters import SAMPLED, LogprobsMode
from seedspec.types import FinishReason, ToolCall

VERSION = max(parameter.sampled_since for parameter in SAMPLED)  # the latest


class _Part(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)


class OfferedTool(_Part):
    name: str
    parameters: str | None
    strict: bool


class OfferedTools(_Part):
    style: str
    required: bool
    several: bool
    offered: Items[OfferedTool]


class RecordedCall(_Part):
    name: str
    arguments: str

    @staticmethod
    def of(call: ToolCall) -> "RecordedCall":
        return RecordedCall(name=call.name, arguments=call.arguments)


# A parameter that came after version 1 is left out where it is at its default, which is "off".
_NUMBERS: dict[str, Any] = {"max_tokens": (int, ...), "min_tokens": (int, ...)} | {
    it.name: (it.type, ... if it.sampled_since == 1 else it.default) for it in SAMPLED
}


class EffectiveParameters(create_model("Numbers", __base__=_Part, **_NUMBERS)):  # type: ignore[misc]
    """The parameters as they were applied, with no default left for a later release to change.

    A schema is JSON text, since the order of its keys decides the reply's. There is no grammar, so
    a receipt can ask no more of a verifier than a request can.
    """

    logit_bias: dict[str, float]
    logprobs_mode: LogprobsMode
    stop: Items[str]
    end_token_ids: Items[int]
    json_object: bool
    json_schema: str | None
    regex: str | None
    choice: Items[str] | None
    tools: OfferedTools | None


class Receipt(_Part):
    receipt_version: int
    model: str
    fingerprint: str
    fingerprint_parts: dict[str, str]
    context_length: int
    llguidance: str
    seed: int
    choice: int
    parameters: EffectiveParameters
    prompt_token_ids: Items[int]
    token_ids: Items[int]
    logprobs: Items[float] | None
    text: str
    tool_calls: Items[RecordedCall]
    finish_reason: FinishReason

    def to_line(self) -> str:
        """Returns it as JSON. That is ASCII, so that no reader finds a line break in it."""
        return json.dumps(self.model_dump(exclude_unset=True), separators=(",", ":"))


def parse(data: dict[str, object]) -> Receipt:
    """Reads a receipt of any version, or raises InvalidRequestError."""
    if (version := data.get("receipt_version", VERSION)) not in range(1, VERSION + 1):
        problem = f"is {one_line(repr(version), 20)}, and this release reads up to {VERSION}"
        raise InvalidRequestError("receipt_version", problem)
    return read_as(Receipt, data)
