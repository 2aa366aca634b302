"""The stored format. docs/receipts.md describes each field.

Users keep receipts for years: a change here needs a new version, and `parse` must go on reading
every earlier one.
"""

import json

from pydantic import BaseModel, ConfigDict

from gateway.validation.shapes import read_as
from seedspec.errors import InvalidRequestError, one_line
from seedspec.types import FinishReason, LogprobsMode, ToolCall

VERSION = 1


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
    offered: list[OfferedTool]


class RecordedCall(_Part):
    name: str
    arguments: str

    @staticmethod
    def of(call: ToolCall) -> "RecordedCall":
        return RecordedCall(name=call.name, arguments=call.arguments)


class EffectiveParameters(_Part):
    """Nothing is left to a default, which a later release might change.

    A schema is JSON text, since the order of its keys decides the reply's. There is no grammar, so
    a receipt can ask no more of a verifier than a request can.
    """

    max_tokens: int
    min_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: dict[str, float]
    logprobs_mode: LogprobsMode
    stop: list[str]
    end_token_ids: list[int]
    json_object: bool
    json_schema: str | None
    regex: str | None
    choice: list[str] | None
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
    prompt_token_ids: list[int]
    token_ids: list[int]
    logprobs: list[float] | None
    text: str
    tool_calls: list[RecordedCall]
    finish_reason: FinishReason

    def to_line(self) -> str:
        """ASCII, so that no reader finds a line break in it."""
        return json.dumps(self.model_dump(), separators=(",", ":"))


def parse(data: dict[str, object]) -> Receipt:
    """Raises InvalidRequestError."""
    if (version := data.get("receipt_version", VERSION)) != VERSION:
        problem = f"is {one_line(repr(version), 20)}, and this release reads version {VERSION}"
        raise InvalidRequestError("receipt_version", problem)
    return read_as(Receipt, data)
