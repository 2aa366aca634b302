"""Builds a reply from verified tokens, and decides where it ends."""

import codecs

from gateway.request import ValidRequest
from gateway.text.codec import TextCodec
from gateway.text.stops import StopMatcher
from seedspec.protocol import Verdict
from seedspec.types import Completion, FinishReason, Usage


class ReplyBuilder:
    """Tokens go in one at a time, so a run of accepted drafts ends just where plain decoding
    would have: text, ids, logprobs and usage are cut together.
    """

    def __init__(self, request: ValidRequest, codec: TextCodec, fingerprint: str) -> None:
        self._request = request
        self._codec = codec
        self._fingerprint = fingerprint
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = StopMatcher(request.stop)
        self._drafted = 0
        self._accepted = 0
        self.num_tokens = 0
        self.finish_reason: FinishReason | None = None

    @property
    def tokens_left(self) -> int:
        return self._request.max_tokens - self.num_tokens

    def commit(self, verdict: Verdict, num_drafted: int) -> Completion:
        """Takes the verdict's tokens up to the end of the reply, and returns them as a piece."""
        text, count = "", 0
        while count < len(verdict.tokens) and not self.finish_reason:
            text += self._add(verdict.tokens[count])
            count += 1
        self._drafted += num_drafted
        self._accepted += min(count, verdict.num_accepted)
        return Completion(
            text=text,
            token_ids=tuple(verdict.tokens[:count]),
            logprobs=tuple(verdict.logprobs[:count]),
            seed=self._request.sampling.seed,
            fingerprint=self._fingerprint,
            finish_reason=self.finish_reason,
            usage=self._usage() if self.finish_reason else None,
        )

    def _add(self, token: int) -> str:
        """Returns the text that the token releases."""
        self.num_tokens += 1
        is_eos = token in self._codec.eos_token_ids
        is_last = is_eos or self.tokens_left == 0
        silent = is_eos or self._codec.token_bytes.is_special(token)
        data = b"" if silent else self._codec.token_bytes[token]
        text = self._stops.feed(self._utf8.decode(data, final=is_last))
        if is_eos or self._stops.matched:
            self.finish_reason = "stop"
        elif is_last:
            self.finish_reason = "length"
        return text + self._stops.flush() if is_last else text

    def _usage(self) -> Usage:
        return Usage(
            prompt_tokens=len(self._request.prompt),
            completion_tokens=self.num_tokens,
            accepted_draft_tokens=self._accepted,
            rejected_draft_tokens=self._drafted - self._accepted,
        )
