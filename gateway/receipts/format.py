"""The stored format. docs/receipts.md describes each field.

Users keep receipts for years: a change here needs a new version, and `parse` must go on reading
every earlier one.
"""

import json
from typing import Literal

from pydantic import BaseModel, ConfigDict

from gateway.validation.shapes import read_as
from seedspec.errors import InvalidRequestError, one_line
from seedspec.types import LogprobsMode

VERSION = 1


class _Part(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)


class EffectiveParameters(_Part):
    """None is left to a default, which a later release might change."""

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
    stop: list[str]
    end_token_ids: list[int]
    grammar: str | None
    logprobs_mode: LogprobsMode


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
    finish_reason: Literal["stop", "length"]

    def to_line(self) -> str:
        """ASCII, so that no reader finds a line break in it."""
        return json.dumps(self.model_dump(), separators=(",", ":"))


def parse(data: dict[str, object]) -> Receipt:
    """Raises InvalidRequestError."""
    if (version := data.get("receipt_version", VERSION)) != VERSION:
        problem = f"is {one_line(repr(version), 20)}, and this release reads version {VERSION}"
        raise InvalidRequestError("receipt_version", problem)
    return read_as(Receipt, data)
