"""Logprobs in OpenAI's and vLLM's shapes. Arrays are iterators, to be encoded once and in order."""

import codecs
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, islice
from typing import Any

from gateway.replies.logprobs import LogprobArrays, arrays_in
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


def _namer(table: TokenBytes, as_ids: bool) -> Callable[[int], str]:
    return "token_id:{}".format if as_ids else lambda token: token_text(table[token])


def chat_logprobs(entries: Sequence[TokenLogprobs], as_ids: bool = False) -> dict[str, Any]:
    content = chain.from_iterable(_chat_entries(each, as_ids) for each in arrays_in(entries))
    return {"content": content, "refusal": None}


def _chat_entries(arrays: LogprobArrays, as_ids: bool) -> Iterator[dict[str, Any]]:
    table, name = arrays.token_bytes, _namer(arrays.token_bytes, as_ids)

    def describe(token: int, logprob: float) -> dict[str, Any]:
        return {"token": name(token), "logprob": logprob, "bytes": list(table[token])}

    for index, own in enumerate(zip(arrays.token_ids, arrays.values, strict=True)):
        yield {**describe(*own), "top_logprobs": [describe(*it) for it in arrays.top(index)]}


def prompt_logprobs(entries: Sequence[TokenLogprobs]) -> Iterator[dict[int, Any] | None]:
    """Yields, in vLLM's shape, each prompt token and then the likeliest at its position."""
    yield None  # nothing comes before the first token
    for arrays in arrays_in(entries):
        name = _namer(arrays.token_bytes, as_ids=False)
        for index, own in enumerate(zip(arrays.token_ids, arrays.values, strict=True)):
            yield {
                token: {"logprob": logprob, "rank": rank, "decoded_token": name(token)}
                for rank, (token, logprob) in ((None, own), *enumerate(arrays.top(index), 1))
            }


class CompletionLogprobs:
    """Formats one reply's logprobs for /v1/completions.

    Give it the pieces in order, since text offsets run on from piece to piece.
    """

    def __init__(
        self, token_bytes: TokenBytes, num_top: int, as_ids: bool, shows_special: bool
    ) -> None:
        self._token_bytes, self._num_top, self._shows_special = token_bytes, num_top, shows_special
        self._name = _namer(token_bytes, as_ids)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = 0

    def describe(
        self, piece: Completion, with_prompt: bool, prompt_offsets: Sequence[int] | None
    ) -> dict[str, Any]:
        """`prompt_offsets` is None for a prompt whose text was made from its tokens."""
        arrays = arrays_in(piece.prompt_logprobs if with_prompt else (), piece.logprobs)
        # Nothing comes before the prompt's first token, which so has no logprob.
        first, none = piece.prompt_token_ids[:with_prompt], [None] * with_prompt
        offsets = self._reply_offsets(piece)
        if with_prompt:
            offsets = chain(self._prompt_offsets(piece, prompt_offsets), offsets)
        return {
            "tokens": map(self._name, chain(first, *[each.token_ids for each in arrays])),
            "token_logprobs": chain(none, *[each.values for each in arrays]),
            "top_logprobs": chain(none, *map(self._tops, arrays)),
            "text_offset": offsets,
        }

    def _prompt_offsets(self, piece: Completion, known: Sequence[int] | None) -> Iterator[int]:
        yield from known or self._advance(self._token_bytes[it] for it in piece.prompt_token_ids)
        self._utf8.reset()
        self._offset = len(piece.prompt_text)

    def _reply_offsets(self, piece: Completion) -> Iterator[int]:
        table, shows_special = self._token_bytes, self._shows_special
        return self._advance(
            table[it] if shows_special or not table.is_special(it) else b""
            for it in piece.token_ids
        )

    def _advance(self, spans: Iterable[bytes]) -> Iterator[int]:
        for span in spans:
            yield self._offset
            self._offset += len(self._utf8.decode(span))

    def _tops(self, arrays: LogprobArrays) -> Iterator[dict[str, float]]:
        """Yields the likeliest tokens at each position, and the chosen one.

        Of two that read the same, the likelier stays.
        """
        for index, own in enumerate(zip(arrays.token_ids, arrays.values, strict=True)):
            top: dict[str, float] = {}
            for token, logprob in (*islice(arrays.top(index), self._num_top), own):
                top.setdefault(self._name(token), logprob)
            yield top
