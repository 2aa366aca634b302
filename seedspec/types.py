"""Requests and replies as plain Python values. The protos document each field."""

import datetime
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Literal, NamedTuple, NotRequired, TypeAlias, TypedDict

from seedspec.parameters import LogprobsMode as LogprobsMode
from seedspec.parameters import Parameters as Parameters

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]
Origin: TypeAlias = Literal["plain", "draft", "correction", "bonus"]
PauseMode: TypeAlias = Literal["keep", "wait", "abort"]
ToolMode: TypeAlias = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # a JSON Schema
    strict: bool = False


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """More of a call that is being written. Only a call's first delta has its id and its name."""

    index: int  # among the reply's calls
    arguments: str
    id: str = ""
    name: str = ""


class Message(TypedDict):
    role: str
    content: str
    reasoning_content: NotRequired[str]
    name: NotRequired[str]
    tool_calls: NotRequired[Sequence[ToolCall]]
    tool_call_id: NotRequired[str]


@dataclass(frozen=True)
class Chat:
    """A conversation. A bare list of messages will do where the rest is left as it is."""

    messages: Sequence[Message]
    date: datetime.date | None = None
    tools: Sequence[Tool] = ()
    tool_choice: ToolMode | Tool = "auto"  # a Tool stands for the one of `tools` with its name
    parallel_tool_calls: bool = True
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None  # by default, unless the final message is continued
    continue_final_message: bool = False


Prompt: TypeAlias = str | Sequence[int] | Sequence[Message] | Chat


class TopLogprob(NamedTuple):
    token_id: int
    logprob: float
    token_bytes: bytes = b""


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    token_id: int
    logprob: float
    top: tuple[TopLogprob, ...] = ()
    token_bytes: bytes = b""


class TokenOrigin(NamedTuple):
    origin: Origin
    text: str


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    accepted_draft_tokens: int
    rejected_draft_tokens: int
    cached_tokens: int = 0
    reasoning_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Completion:
    """A reply, or a piece of one.

    Only the first piece has the prompt's fields, and only the last `finish_reason`, `stop_string`,
    `usage` and `receipt`. Only pieces have `tool_call_deltas`. A client's sequences are tuples. The
    gateway keeps long ones in arrays.
    """

    text: str
    token_ids: Sequence[int]
    logprobs: Sequence[TokenLogprobs]
    seed: int
    fingerprint: str
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    index: int = 0
    logprobs_mode: LogprobsMode | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    prompt_text: str = ""
    prompt_token_ids: Sequence[int] = ()
    prompt_logprobs: Sequence[TokenLogprobs] = ()
    receipt: str = ""  # one line of JSON
    origins: tuple[TokenOrigin, ...] = ()
    reasoning_content: str = ""
    tool_call_deltas: tuple[ToolCallDelta, ...] = ()
    stop_string: str = ""  # the one that ended it
    sampling_mask: Sequence[Sequence[int]] = ()  # for each token, the ids that it was drawn from

    @staticmethod
    def join(pieces: Iterable["Completion"]) -> "Completion":
        """Returns the reply that its pieces add up to."""
        parts = list(pieces)
        return replace(
            parts[0],
            text="".join(part.text for part in parts),
            token_ids=tuple(chain.from_iterable(part.token_ids for part in parts)),
            logprobs=tuple(chain.from_iterable(part.logprobs for part in parts)),
            tool_calls=tuple(chain.from_iterable(part.tool_calls for part in parts)),
            origins=tuple(chain.from_iterable(part.origins for part in parts)),
            sampling_mask=tuple(chain.from_iterable(part.sampling_mask for part in parts)),
            reasoning_content="".join(part.reasoning_content for part in parts),
            tool_call_deltas=(),
            finish_reason=parts[-1].finish_reason,
            stop_string=parts[-1].stop_string,
            usage=parts[-1].usage,
            receipt=parts[-1].receipt,
        )

    @staticmethod
    def join_all(pieces: Iterable["Completion"]) -> list["Completion"]:
        """Returns the replies of a stream that has several, in order of index."""
        by_index: dict[int, list[Completion]] = {}
        for piece in pieces:
            by_index.setdefault(piece.index, []).append(piece)
        return [Completion.join(by_index[index]) for index in sorted(by_index)]


@dataclass(frozen=True)
class Audit:
    """What a replay found."""

    finding: str
    proved_tokens: int
    expected_token_id: int | None = None

    @property
    def proved(self) -> bool:
        return not self.finding


@dataclass(frozen=True)
class ModelInfo:
    name: str
    context_length: int
    vocab_size: int
    fingerprint: str
    fingerprint_parts: Mapping[str, str]
    revision: str = ""  # the hub commit; empty for a model in a folder
    parent: str = ""  # an adapter's base
    weight_version: str = ""  # the label that the base's update gave it
