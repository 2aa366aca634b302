"""Builds a reply's pieces from verified tokens."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from gateway.replies.logprobs import LogprobArrays
from gateway.replies.reader import ReplyReader
from gateway.text.codec import TextCodec
from gateway.validation.request import ValidRequest
from seedspec.parameters import LogprobsMode
from seedspec.types import Completion, FinishReason, Origin, TokenLogprobs, TokenOrigin, Usage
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
        self._reader = ReplyReader(request, index, codec)
        mode: LogprobsMode = "sampled" if request.sampling.sampled_logprobs else "raw"
        self._piece = partial(
            Completion,
            seed=prompt.seed,
            fingerprint=fingerprint,
            index=index,
            logprobs_mode=None if request.logprobs is None else mode,
        )
        scores_prompt = request.prompt_logprobs is not None
        # None once the first piece has taken them.
        self._prompt_logprobs = LogprobArrays(codec.token_bytes) if scores_prompt else None
        self._drafted = 0
        self._accepted = 0
        self.cached_tokens: int | None = None  # None until its first prefill starts

    @property
    def num_tokens(self) -> int:
        return self._reader.num_tokens

    @property
    def finish_reason(self) -> FinishReason | None:
        return self._reader.finish_reason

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
            count = self._request.prompt_logprobs
            self._prompt_logprobs.extend(self._likeliest(verdict.prompt_logprobs, count))

    def add(self, verdicts: Iterable[tuple[Verdict, Sequence[int]]]) -> Completion:
        """Takes the verdicts' tokens up to the end of the reply, and returns them as one piece.

        Each verdict comes with the draft that it judged.
        """
        request, reader = self._request, self._reader
        is_first = not reader.num_tokens
        if self._prompt.max_tokens == 0:
            reader.finish_reason = "length"
        tokens: list[int] = []
        thoughts: list[str] = []
        texts: list[str] = []
        logprobs: list[TokenLogprobs] = []
        origins: list[Origin] = []
        masks: list[bytes] = []
        for verdict, draft in verdicts:
            if reader.finish_reason:
                break
            count = 0
            for token in verdict.tokens:
                thought, text = reader.read(token)
                thoughts.append(thought)
                texts.append(text)
                tokens.append(token)
                count += 1
                if reader.finish_reason:
                    break
            if request.logprobs is not None:
                logprobs += self._likeliest(verdict.logprobs[:count], request.logprobs)
            masks += verdict.sampling_mask[:count]
            if request.return_origins:
                origins += origins_of(verdict.tokens, draft)
            if draft:
                self._drafted += len(draft)
                self._accepted += min(count, verdict.num_accepted)
        deltas, calls = reader.calls.take()
        piece = self._piece(
            "".join(texts),
            tuple(tokens),
            LogprobArrays(self._token_bytes, logprobs) if logprobs else (),
            reasoning_content="".join(thoughts),
            tool_calls=calls,
            tool_call_deltas=deltas,
            origins=tuple(map(TokenOrigin, origins, texts)),
            sampling_mask=[array("I", mask) for mask in masks] if masks else (),
        )
        if reason := reader.finish_reason:
            piece = replace(
                piece, finish_reason=reason, stop_string=reader.stop_string, usage=self._usage()
            )
        return self._with_prompt(piece) if is_first else piece

    def _likeliest(
        self, entries: Sequence[TokenLogprobs], count: int | None
    ) -> Sequence[TokenLogprobs]:
        """Keeps so many of the likeliest. A worker gives a prompt's and a reply's tokens alike."""
        if count == self._request.sampling.logprobs:
            return entries
        return [replace(entry, top=entry.top[:count]) for entry in entries]

    def _with_prompt(self, piece: Completion) -> Completion:
        """Returns the first piece, with what it says of the prompt."""
        request, prompt = self._request, self._prompt
        scores, self._prompt_logprobs = self._prompt_logprobs, None
        has_ids = request.echo or request.return_token_ids or scores is not None
        return replace(
            piece,
            prompt_text=prompt.echoed_text,
            prompt_token_ids=prompt.token_ids if has_ids else (),
            prompt_logprobs=scores or (),
        )

    def _usage(self) -> Usage:
        return Usage(
            prompt_tokens=len(self._prompt.token_ids),
            completion_tokens=self.num_tokens,
            accepted_draft_tokens=self._accepted,
            rejected_draft_tokens=self._drafted - self._accepted,
            cached_tokens=self.cached_tokens or 0,
            reasoning_tokens=self._reader.num_reasoning_tokens,
        )
