"""A request's replies as vLLM's token ids, whole or in chunks."""

from collections.abc import Iterable, Iterator, Sequence

from gateway.fronts.http.responses import OnePromptRenderer
from gateway.fronts.http.routes import Json
from gateway.replies.logprobs import arrays_in
from seedspec.types import Completion, TokenLogprobs


class TokensRenderer(OnePromptRenderer):
    whole_object, chunk_object = "generate", "generate.chunk"
    always_has_token_ids = True

    def _content(self, piece: Completion, is_first: bool, streamed: bool) -> Json:
        logprobs = {"content": _entries(piece.logprobs)} if piece.logprobs_mode else None
        return {"logprobs": logprobs, "sampling_mask": None}

    def _envelope(self, kind: str, choices: Iterable[Json]) -> Json:
        return {"request_id": self._header["id"], **super()._envelope(kind, choices)}


def _entries(logprobs: Sequence[TokenLogprobs]) -> Iterator[Json]:
    """Yields each token's entry. Its `top_logprobs` has that token first, then the likeliest."""
    for arrays in arrays_in(logprobs):
        for index, (token, value) in enumerate(zip(arrays.token_ids, arrays.values, strict=True)):
            top = {token: _entry(token, value, None)}
            for rank, (other, logprob) in enumerate(arrays.top(index), 1):
                top[other] = _entry(other, logprob, rank)
            yield {**top[token], "top_logprobs": [*top.values()]}


def _entry(token: int, logprob: float, rank: int | None) -> Json:
    """Names the token in both of vLLM's ways: TRL reads that of the release beside it."""
    return {"token_id": token, "token": f"token_id:{token}", "logprob": logprob, "rank": rank}
