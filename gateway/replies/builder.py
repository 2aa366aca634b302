"""Builds a reply from verified tokens, and decides where it ends."""

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from gateway.replies.logprobs import LogprobArrays
from gateway.text.codec import TextCodec
from gateway.text.stops import StopMatcher
from gateway.tools.parser import CallParser
from gateway.validation.grammars import FORMATS
from gateway.validation.request import ValidRequest
from seedspec.parameters import LogprobsMode
from seedspec.types import (
    Completion,
    FinishReason,
    Origin,
    TokenLogprobs,
    TokenOrigin,
    ToolCall,
    Usage,
)
from seedspec.workers.messages import Verdict


def origins_of(tokens: Sequence[int], draft: Sequence[int]) -> list[Origin]:
    """Returns the origin of each of a verdict's tokens.

    After a leaf, which leaves the draft, nothing had been guessed.
    """
    *accepted, last = tokens
    guess = draft[len(accepted) :][:1] if accepted == list(draft[: len(accepted)]) else ()
    origins: list[Origin] = ["draft"] * len(accepted)
    if guess and guess[0] != last:
        return [*origins, "correction"]
    return [*origins, "bonus" if accepted else "plain"]


class ReplyBuilder:
    """Turns verified tokens into a reply's pieces.

    Tokens go in one at a time, so a run of accepted drafts ends just where plain decoding would
    have: text, ids, logprobs and usage are cut together.
    """

    def __init__(
        self, request: ValidRequest, index: int, codec: TextCodec, fingerprint: str
    ) -> None:
        self._request = request
        self._prompt = prompt = request.prompt_of(index)
        self._token_bytes = codec.token_bytes
        sampling = request.sampling
        mode: LogprobsMode = "sampled" if sampling.sampled_logprobs else "raw"
        self._piece = partial(
            Completion,
            seed=sampling.seed,
            fingerprint=fingerprint,
            index=index,
            logprobs_mode=None if sampling.logprobs is None else mode,
        )
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = StopMatcher(request.stop)
        # A format decides every character of its answer, a first space too.
        is_formatted = any(map(request.answer_format.get, FORMATS))
        self._drops_space = prompt.is_chat and codec.has_space_prefix and not is_formatted
        identity = [sampling.seed, index % request.n, prompt.text]
        self._calls = CallParser(prompt.tools, identity) if prompt.tools else None
        scores_prompt = request.echo and sampling.logprobs is not None
        # None once the first piece has taken them.
        self._prompt_logprobs = LogprobArrays(codec.token_bytes) if scores_prompt else None
        self._drafted = 0
        self._accepted = 0
        self.cached_tokens: int | None = None  # None until its first prefill starts
        self.num_tokens = 0
        self.finish_reason: FinishReason | None = None

    @property
    def first_unscored(self) -> int | None:
        """The first position whose logits are still wanted for the prompt's logprobs, if any is."""
        if self._prompt_logprobs is None:
            return None
        position = len(self._prompt_logprobs)
        return position if position < len(self._prompt.token_ids) - 1 else None

    def unscored(self, start: int, end: int) -> Sequence[int]:
        """Returns those of the prompt tokens after positions [start, end) that still need
        logprobs.
        """
        if (first := self.first_unscored) is None:
            return ()
        return self._prompt.token_ids[max(start, first) + 1 : end + 1]

    def note_scores(self, verdict: Verdict) -> None:
        if self._prompt_logprobs is not None:
            self._prompt_logprobs.extend(verdict.prompt_logprobs)

    def add(self, verdicts: Iterable[tuple[Verdict, Sequence[int]]]) -> Completion:
        """Takes the verdicts' tokens up to the end of the reply, and returns them as one piece.

        Each verdict comes with the draft that it judged.
        """
        is_first = not self.num_tokens
        if self._prompt.max_tokens == 0:
            self.finish_reason = "length"
        tokens: list[int] = []
        texts: list[str] = []
        calls: list[ToolCall] = []
        logprobs: list[TokenLogprobs] = []
        origins: list[Origin] = []
        for verdict, draft in verdicts:
            if self.finish_reason:
                break
            count = 0
            for token in verdict.tokens:
                text = self._add(token)
                if self._calls:
                    text = self._take_calls(self._calls, text, calls)
                if text and self._drops_space:
                    text, self._drops_space = text.removeprefix(" "), False
                texts.append(text)
                tokens.append(token)
                count += 1
                if self.finish_reason:
                    break
            logprobs += verdict.logprobs[:count]
            if self._request.return_origins:
                origins += origins_of(verdict.tokens, draft)
            if draft:
                self._drafted += len(draft)
                self._accepted += min(count, verdict.num_accepted)
        piece = self._piece(
            "".join(texts),
            tuple(tokens),
            LogprobArrays(self._token_bytes, logprobs) if logprobs else (),
            tool_calls=tuple(calls),
            origins=tuple(map(TokenOrigin, origins, texts)),
            finish_reason=self.finish_reason,
            usage=self._usage() if self.finish_reason else None,
        )
        return self._with_prompt(piece) if is_first else piece

    def _with_prompt(self, piece: Completion) -> Completion:
        """Returns the first piece, with what it says of the prompt."""
        request, prompt = self._request, self._prompt
        scores, self._prompt_logprobs = self._prompt_logprobs, None
        return replace(
            piece,
            prompt_text=prompt.echoed_text,
            prompt_token_ids=prompt.token_ids if request.echo or request.return_token_ids else (),
            prompt_logprobs=scores or (),
        )

    def _add(self, token: int) -> str:
        """Returns the text that the token releases."""
        self.num_tokens += 1
        is_end = token in self._request.end_token_ids
        is_last = is_end or self.num_tokens == self._prompt.max_tokens
        silent = is_end or self._token_bytes.is_special(token)
        decoded = self._utf8.decode(b"" if silent else self._token_bytes[token], final=is_last)
        text = self._stops.feed(decoded, may_stop=self.num_tokens > self._request.min_tokens)
        if is_end or self._stops.matched:
            self.finish_reason = "stop"
        elif is_last:
            self.finish_reason = "length"
        return text + self._stops.flush() if is_last else text

    def _take_calls(self, parser: CallParser, text: str, calls: list[ToolCall]) -> str:
        """Moves the calls that `text` completes to `calls`, and returns the text that is left."""
        text, new_calls = parser.feed(text, final=self.finish_reason is not None)
        calls += new_calls
        if self.finish_reason == "stop" and parser.num_calls:
            self.finish_reason = "tool_calls"
        return text

    def _usage(self) -> Usage:
        return Usage(
            prompt_tokens=len(self._prompt.token_ids),
            completion_tokens=self.num_tokens,
            accepted_draft_tokens=self._accepted,
            rejected_draft_tokens=self._drafted - self._accepted,
            cached_tokens=self.cached_tokens or 0,
        )
