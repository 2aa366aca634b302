"""Logprobs in OpenAI's two shapes."""

import codecs
from collections.abc import Iterable, Sequence
from typing import Any

from gateway.validation.request import ValidPrompt
from seedspec.model.token_bytes import TokenBytes
from seedspec.types import Completion, TokenLogprobs, TopLogprob


def token_text(data: bytes) -> str:
    """Returns a token as text.

    Part of a character is spelt out as OpenAI does, so that such tokens stay distinct.
    """
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def chat_logprobs(entries: Sequence[TokenLogprobs]) -> dict[str, Any]:
    def describe(entry: TokenLogprobs | TopLogprob) -> dict[str, Any]:
        data = entry.token_bytes
        return {"token": token_text(data), "logprob": entry.logprob, "bytes": list(data)}

    content = [{**describe(e), "top_logprobs": list(map(describe, e.top))} for e in entries]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """Formats one reply's logprobs for /v1/completions.

    Give it the pieces in order, since text offsets run on from piece to piece.
    """

    def __init__(self, prompt: ValidPrompt, token_bytes: TokenBytes) -> None:
        self._prompt = prompt
        self._token_bytes = token_bytes
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = 0

    def describe(self, piece: Completion, with_prompt: bool) -> dict[str, Any]:
        entries = [*piece.prompt_logprobs, *piece.logprobs]
        tokens = [token_text(entry.token_bytes) for entry in entries]
        values: list[float | None] = [entry.logprob for entry in entries]
        tops: list[dict[str, float] | None] = list(map(_top, entries))
        offsets = []
        if with_prompt:  # nothing comes before its first token, which so has no logprob
            tokens.insert(0, token_text(self._token_bytes[self._prompt.token_ids[0]]))
            values.insert(0, None)
            tops.insert(0, None)
            offsets += self._advance(self._prompt_spans())
            self._utf8.reset()
            self._offset = len(piece.prompt_text)
        is_silent = self._token_bytes.is_special
        offsets += self._advance(
            b"" if is_silent(entry.token_id) else entry.token_bytes for entry in piece.logprobs
        )
        return {
            "tokens": tokens,
            "token_logprobs": values,
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def _advance(self, spans: Iterable[bytes]) -> list[int]:
        offsets = []
        for span in spans:
            offsets.append(self._offset)
            self._offset += len(self._utf8.decode(span))
        return offsets

    def _prompt_spans(self) -> list[bytes]:
        """Returns what each prompt token covers of the echoed text, which lacks a BOS or a first
        space that the tokenizer added.
        """
        spans = [self._token_bytes[token] for token in self._prompt.token_ids]
        if self._prompt.text is None:
            return spans
        text, at = self._prompt.text.encode(), 0
        for index, span in enumerate(spans):
            candidates = (span, span.removeprefix(b" "), b"")
            spans[index] = next(each for each in candidates if text.startswith(each, at))
            at += len(spans[index])
        return spans


def _top(entry: TokenLogprobs) -> dict[str, float]:
    """Returns the likeliest tokens, and the chosen one.

    Of two that read the same, the likelier stays.
    """
    top: dict[str, float] = {}
    for each in (*entry.top, TopLogprob(entry.token_id, entry.logprob, entry.token_bytes)):
        top.setdefault(token_text(each.token_bytes), each.logprob)
    return top
