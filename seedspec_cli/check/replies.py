"""A reply from any server, read from either route's response or from its chunks."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Token:
    text: str
    logprob: float  # NaN where the server sent null
    top: tuple[tuple[str, float], ...] = ()  # in order of text, since ties come in any


@dataclass(frozen=True)
class Reply:
    text: str  # its thinking, and then its answer
    tokens: tuple[Token, ...] = ()  # only with logprobs
    finish_reason: str | None = None
    seed: int | None = None  # if the server reports the one that it used
    has_derived_seed: bool = False  # from the prompt: it repeats the reply in the scope "request"
    cached_tokens: int = 0
    fingerprint: str | None = None


def read_reply(chunks: Iterable[Mapping[str, Any]]) -> Reply:
    """Joins a response's chunks into a reply.

    Call it within `Server.post`, which explains the errors of another shape.
    """
    thoughts, texts, tokens, finish_reason = [], [], list[Token](), None
    envelope: dict[str, Any] = {}
    own_seed = None
    for chunk in chunks:
        envelope |= {name: value for name, value in chunk.items() if value is not None}
        for choice in (chunk.get("choices") or [])[:1]:
            message = choice.get("message") or choice.get("delta") or {}
            # A server may send its thinking under both names.
            thoughts.append(_text(message.get("reasoning_content") or message.get("reasoning")))
            texts += [choice.get("text"), _text(message.get("content"))]
            tokens += _tokens(choice.get("logprobs") or {})
            finish_reason = choice.get("finish_reason") or finish_reason
            own_seed = choice.get("seed", own_seed)
    if not texts:
        raise ValueError("a response with no choices")
    details = envelope.get("usage", {}).get("prompt_tokens_details") or {}
    seed = envelope.get("seed") if own_seed is None else own_seed
    fingerprint = envelope.get("system_fingerprint")
    return Reply(
        text="".join(filter(None, thoughts + texts)),
        tokens=tuple(tokens),
        finish_reason=finish_reason and str(finish_reason),
        seed=seed if type(seed) is int else None,
        has_derived_seed=own_seed is not None,
        cached_tokens=int(details.get("cached_tokens") or 0),
        fingerprint=fingerprint and str(fingerprint),
    )


def _text(content: Any) -> Any:
    return (
        "".join(part.get("text", "") for part in content) if isinstance(content, list) else content
    )


def _tokens(logprobs: Mapping[str, Any]) -> Iterator[Token]:
    """Yields the tokens of logprobs in the chat route's shape, which llama.cpp uses on both, or in
    that of /v1/completions.
    """
    for entry in logprobs.get("content") or ():
        top = [(_spelling(it), _number(it["logprob"])) for it in entry.get("top_logprobs") or ()]
        yield Token(_spelling(entry), _number(entry["logprob"]), tuple(sorted(top)))
    tops = logprobs.get("top_logprobs")
    for index, text in enumerate(logprobs.get("tokens") or ()):
        listed = tops[index] if tops else None
        top = [(str(name), _number(value)) for name, value in (listed or {}).items()]
        yield Token(str(text), _number(logprobs["token_logprobs"][index]), tuple(sorted(top)))


def _spelling(entry: Mapping[str, Any]) -> str:
    """Parts of characters have distinct bytes, and may have the same text."""
    if isinstance(data := entry.get("bytes"), list) and data:
        return bytes(data).decode(errors="backslashreplace")
    return str(entry["token"])


def _number(value: Any) -> float:
    return math.nan if value is None else float(value)
