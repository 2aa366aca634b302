"""Logprobs in OpenAI's two shapes. Their arrays are iterators, to be encoded once and in order."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any

from gateway.replies.logprobs import LogprobArrays, arrays_in
from gateway.validation.request import ValidPrompt
from seedspec.model.token_bytes import TokenBytes
from seedspec.types import Completion, TokenLogprobs


@cache
def token_text(data: bytes) -> str:
    """Returns a token as text.

    Part of a character is spelt out as OpenAI does, so that such tokens stay distinct.
    """
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def chat_logprobs(entries: Sequence[TokenLogprobs]) -> dict[str, Any]:
    return {"content": chain.from_iterable(map(_chat_entries, arrays_in(entries))), "refusal": None}


def _chat_entries(arrays: LogprobArrays) -> Iterator[dict[str, Any]]:
    def describe(token: int, logprob: float) -> dict[str, Any]:
        data = arrays.token_bytes[token]
        return {"token": token_text(data), "logprob": logprob, "bytes": list(data)}

    for index, own in enumerate(zip(arrays.token_ids, arrays.values, strict=True)):
        yield {**describe(*own), "top_logprobs": [describe(*it) for it in arrays.top(index)]}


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
        arrays = arrays_in(piece.prompt_logprobs, piece.logprobs)
        # Nothing comes before the prompt's first token, which so has no logprob.
        first, none = self._prompt.token_ids[:with_prompt], [None] * with_prompt
        ids = chain(first, *[each.token_ids for each in arrays])
        return {
            "tokens": (token_text(self._token_bytes[token]) for token in ids),
            "token_logprobs": chain(none, *[each.values for each in arrays]),
            "top_logprobs": chain(none, *map(_tops, arrays)),
            "text_offset": self._offsets(piece, with_prompt),
        }

    def _offsets(self, piece: Completion, with_prompt: bool) -> Iterator[int]:
        if with_prompt:
            yield from self._advance(self._prompt_spans())
            self._utf8.reset()
            self._offset = len(piece.prompt_text)
        table = self._token_bytes
        yield from self._advance(
            b"" if table.is_special(it) else table[it] for it in piece.token_ids
        )

    def _advance(self, spans: Iterable[bytes]) -> Iterator[int]:
        for span in spans:
            yield self._offset
            self._offset += len(self._utf8.decode(span))

    def _prompt_spans(self) -> Iterator[bytes]:
        """Yields what each prompt token covers of the echoed text, which lacks a BOS or a first
        space that the tokenizer added.
        """
        spans = (self._token_bytes[token] for token in self._prompt.token_ids)
        if self._prompt.text is None:
            yield from spans
            return
        text, at = self._prompt.text.encode(), 0
        for span in spans:
            candidates = (span, span.removeprefix(b" "), b"")
            covered = next(each for each in candidates if text.startswith(each, at))
            at += len(covered)
            yield covered


def _tops(arrays: LogprobArrays) -> Iterator[dict[str, float]]:
    """Yields the likeliest tokens at each position, and the chosen one.

    Of two that read the same, the likelier stays.
    """
    table = arrays.token_bytes
    for index, own in enumerate(zip(arrays.token_ids, arrays.values, strict=True)):
        top: dict[str, float] = {}
        for token, logprob in (*arrays.top(index), own):
            top.setdefault(token_text(table[token]), logprob)
        yield top
