"""A reply as `seedspec generate` writes it."""

import json
from dataclasses import asdict
from typing import Any

from seedspec import Completion, TokenLogprobs


def reply_json(reply: Completion) -> dict[str, Any]:
    """Returns a reply as JSON, without the fields that it does not use."""
    usage = reply.usage and asdict(reply.usage)
    if usage and not usage["reasoning_tokens"]:
        del usage["reasoning_tokens"]
    asked_for = {
        "reasoning_content": reply.reasoning_content,
        "tool_calls": list(map(asdict, reply.tool_calls)),
        "logprobs_mode": reply.logprobs_mode,
        "logprobs": list(map(_logprobs_json, reply.logprobs)),
        "prompt_text": reply.prompt_text,
        "prompt_token_ids": reply.prompt_token_ids,
        "prompt_logprobs": list(map(_logprobs_json, reply.prompt_logprobs)),
        "origins": [each._asdict() for each in reply.origins],
        "receipt": reply.receipt and json.loads(reply.receipt),
    }
    return {
        "text": reply.text,
        "finish_reason": reply.finish_reason,
        "token_ids": reply.token_ids,
        **{name: value for name, value in asked_for.items() if value},
        "seed": reply.seed,
        "fingerprint": reply.fingerprint,
        "usage": usage,
    }


def _logprobs_json(entry: TokenLogprobs) -> dict[str, Any]:
    top = [{**other._asdict(), "token_bytes": list(other.token_bytes)} for other in entry.top]
    own = {"token_id": entry.token_id, "logprob": entry.logprob}
    return {**own, "token_bytes": list(entry.token_bytes), "top": top}
