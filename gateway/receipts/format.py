"""The stored format. docs/receipts.md describes each field.

Users keep receipts for years: a change here needs a new version, and `parse` must go on reading
every earlier one.
"""

import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, create_model

from gateway.thinking.styles import Phase
from gateway.validation.shapes import Items, read_as
from seedspec.errors import InvalidRequestError, one_line
from seedspec.parameters import SAMPLED, LogprobsMode
from seedspec.types import FinishReason, ToolCall

VERSION = max(2, *(parameter.sampled_since for parameter in SAMPLED))  # the latest
FIRST_STYLES = ("tagged", "llama3", "bare")  # the styles of calls that version 1 has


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


class RecordedThinking(_Part):
    style: str
    phase: Phase
    parsed: bool
    budget: int | None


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

    A schema is JSON text, since the order of its keys decides the reply's. The verifier's grammar
    is not stored, so a receipt can ask no more of a verifier than a request can.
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
    # Since version 2, and left out where they are unused.
    grammar: str | None = None
    allowed_token_ids: Items[int] | None = None
    bad_words: Items[str] | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    thinking: RecordedThinking | None = None
    seed_scope: Literal["request", "prompt"] = "request"
    request_seed: int | None = None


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
    reasoning_content: str = ""  # since version 2, with parsed thinking

    @property
    def least_version(self) -> int:
        """The first version of the format that has all that it uses."""
        given, used = self.parameters, self.parameters.model_fields_set
        versions = [it.sampled_since for it in SAMPLED if it.name in used]
        later = {name for name, it in type(given).model_fields.items() if not it.is_required()}
        has_later_style = given.tools is not None and given.tools.style not in FIRST_STYLES
        if used & later or has_later_style or "reasoning_content" in self.model_fields_set:
            versions.append(2)
        return max(versions)

    def to_line(self) -> str:
        """Returns it as JSON. That is ASCII, so that no reader finds a line break in it."""
        return json.dumps(self.model_dump(exclude_unset=True), separators=(",", ":"))


def parse(data: dict[str, object]) -> Receipt:
    """Reads a receipt of any version, or raises InvalidRequestError."""
    if (version := data.get("receipt_version", VERSION)) not in range(1, VERSION + 1):
        problem = f"is {one_line(repr(version), 20)}, and this release reads up to {VERSION}"
        raise InvalidRequestError("receipt_version", problem)
    receipt = read_as(Receipt, data)
    if receipt.least_version > receipt.receipt_version:
        problem = f"is {receipt.receipt_version}, but it has fields of {receipt.least_version}"
        raise InvalidRequestError("receipt_version", problem)
    return receipt
