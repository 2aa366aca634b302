"""Times one streamed request."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from seedspec_cli.bench.prompts import BenchPrompt
from seedspec_cli.openai_server import Server, ServerError

_GENERATED = ("content", "reasoning_content", "reasoning", "tool_calls")


@dataclass(frozen=True)
class Sample:
    """Counts are from `usage`, since a chunk is not a token."""

    task: str
    first_token_seconds: float
    later_seconds: float
    prompt_tokens: int
    completion_tokens: int
    accepted_drafts: int
    rejected_drafts: int


def time_request(
    server: Server, prompt: BenchPrompt, settings: Mapping[str, Any], cold: bool
) -> Sample:
    body = {
        "messages": [{"role": "user", "content": prompt.text}],
        "stream": True,
        "stream_options": {"include_usage": True},
        **server.own_fields(cold),
        **settings,
    }
    start, first, usage = time.perf_counter(), None, None
    with server.post("chat/completions", body) as chunks:
        for chunk in chunks:
            usage = chunk.get("usage") or usage
            if first is None and any(map(_has_token, chunk.get("choices") or ())):
                first = time.perf_counter()
        end = time.perf_counter()
        if first is None or not usage:
            raise ServerError(f"{server.url} ended a stream with no reply, or with no usage")
        drafts = usage.get("completion_tokens_details") or {}
        return Sample(
            task=prompt.task,
            first_token_seconds=first - start,
            later_seconds=end - first,
            prompt_tokens=usage["prompt_tokens"],
            completion_tokens=usage["completion_tokens"],
            accepted_drafts=drafts.get("accepted_prediction_tokens") or 0,
            rejected_drafts=drafts.get("rejected_prediction_tokens") or 0,
        )


def _has_token(choice: Mapping[str, Any]) -> bool:
    """Returns whether a chunk shows that a token was generated.

    A first chunk may have only the role, and come before the prompt has been read.
    """
    return bool(any(map(choice["delta"].get, _GENERATED)) or choice.get("finish_reason"))
