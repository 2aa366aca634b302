"""A request's replies as OpenAI's objects, whole or in chunks."""

import json
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import ClassVar

from gateway.core import Gateway
from gateway.fronts.http.encoding import Nested, encode_in_parts
from gateway.fronts.http.errors import describe
from gateway.fronts.http.events import Event
from gateway.fronts.http.logprobs import CompletionLogprobs, chat_logprobs, prompt_logprobs
from gateway.fronts.http.offsets import text_offsets
from gateway.fronts.http.routes import Accepted, Json, Renderer
from seedspec.errors import RequestError
from seedspec.types import Completion, ToolCall, ToolCallDelta

_THINKING_FIELDS = ("reasoning_content", "reasoning")  # DeepSeek's name, and vLLM's
_NO_LOGPROBS: Json = {"content": [], "refusal": None}


@dataclass(frozen=True)
class Options:
    """What a body asks of its response's shape."""

    include_usage: bool
    continuous_usage: bool  # each chunk has its own choice's usage so far
    tokens_as_ids: bool
    prompt_logprobs: bool
    ignore_eos: bool  # so an EOS that ends a reply is a stop token


class ChoicesRenderer(Renderer):
    """What the responses that are a list of choices share."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    always_has_token_ids: ClassVar[bool] = False

    def __init__(self, options: Options, accepted: Accepted) -> None:
        request_id, request, model, codec = accepted
        self._options, self._request = options, request
        self._has_token_ids = self.always_has_token_ids or request.return_token_ids
        self._eos_token_ids = () if options.ignore_eos else codec.eos_token_ids
        self._parses_thinking = any(it.thinking and it.thinking.is_parsed for it in request.prompts)
        self._started: set[int] = set()
        self._num_tokens = [0] * request.num_replies
        self._usage: Counter[str] = Counter()
        self._header: Json = {
            "id": request_id,
            "created": int(time.time()),
            "model": model.name,
            "system_fingerprint": model.fingerprint,
            "seed": request.prompts[0].seed,
        }

    def whole(self, replies: Iterable[Completion]) -> Iterator[bytes]:
        if self._request.logprobs is not None:
            sampling = self._request.sampling
            self._header["logprobs_mode"] = "sampled" if sampling.sampled_logprobs else "raw"
        choices = (self._choice(reply, streamed=False) for reply in replies)
        envelope = self._envelope(self.whole_object, choices)
        return encode_in_parts({**envelope, "usage": self._total_usage})

    def opening_events(self) -> Iterable[Event]:
        return ()

    def piece_events(self, piece: Completion) -> Iterable[Event]:
        """Returns a piece's chunk, unless it has nothing to show, as when its text is held back."""
        self._num_tokens[piece.index] += len(piece.token_ids)
        shown = (
            piece.text
            or piece.reasoning_content
            or piece.tool_call_deltas
            or piece.logprobs
            or piece.prompt_token_ids
            or piece.origins
            or piece.sampling_mask
            or piece.finish_reason
        )
        if not (shown or self._has_token_ids or piece.index not in self._started):
            return ()
        return [self._chunk(self._choice(piece, streamed=True))]

    def closing_events(self) -> Iterator[Event]:
        if self._options.include_usage:
            yield Event({**self._envelope(self.chunk_object, []), "usage": self._total_usage()})
        yield Event(b"[DONE]")

    def failure_event(self, error: RequestError) -> Event:
        return Event(describe(error)[1])  # with no [DONE], so that it can't pass for a whole reply

    @abstractmethod
    def _content(self, piece: Completion, is_first: bool, streamed: bool) -> Json:
        """Returns the fields of a choice in which the routes differ."""

    def _chunk(self, choice: Json) -> Event:
        chunk, index = self._envelope(self.chunk_object, [choice]), choice["index"]
        if self._options.continuous_usage:
            prompt = self._request.prompt_of(index)
            chunk["usage"] = _counts(len(prompt.token_ids), self._num_tokens[index])
        elif self._options.include_usage:
            chunk["usage"] = None
        return Event(chunk)

    def _choice(self, piece: Completion, streamed: bool) -> Json:
        request, is_first = self._request, piece.index not in self._started
        self._started.add(piece.index)
        if piece.logprobs_mode:
            self._header["logprobs_mode"] = piece.logprobs_mode
        if usage := piece.usage:
            if piece.index % request.n == 0:  # a prompt counts once, whatever n is
                self._usage.update(prompt=usage.prompt_tokens, cached=usage.cached_tokens)
            self._usage.update(
                completion=usage.completion_tokens,
                accepted=usage.accepted_draft_tokens,
                rejected=usage.rejected_draft_tokens,
                reasoning=usage.reasoning_tokens,
            )
        content = self._content(piece, is_first, streamed)
        choice = {"index": piece.index, **content, "finish_reason": piece.finish_reason}
        if piece.finish_reason:
            choice["stop_reason"] = self._stop_reason(piece)
        if request.seed_scope == "prompt":
            choice["seed"] = piece.seed
        if self._has_token_ids:
            choice["token_ids"] = piece.token_ids
        if request.return_origins:
            choice["origins"] = (each._asdict() for each in piece.origins)
        if request.sampling.with_support:
            choice["sampling_mask"] = Nested(piece.sampling_mask)
        if piece.receipt:
            choice["receipt"] = json.loads(piece.receipt)
        return choice

    def _stop_reason(self, piece: Completion) -> str | int | None:
        """Returns the stop string or the stop token that ended a reply, if one did."""
        last = piece.token_ids[-1] if piece.token_ids else None
        is_stop_token = last in self._request.end_token_ids and last not in self._eos_token_ids
        return piece.stop_string or (last if is_stop_token else None)

    def _envelope(self, kind: str, choices: Iterable[Json]) -> Json:
        return {**self._header, "object": kind, "choices": Nested(choices)}

    def _total_usage(self) -> Json:
        usage = self._usage
        details = {
            "accepted_prediction_tokens": usage["accepted"],
            "rejected_prediction_tokens": usage["rejected"],
        }
        if self._parses_thinking:
            details["reasoning_tokens"] = usage["reasoning"]
        return {
            **_counts(usage["prompt"], usage["completion"]),
            "prompt_tokens_details": {"cached_tokens": usage["cached"]},
            "completion_tokens_details": details,
        }


class CompletionRenderer(ChoicesRenderer):
    whole_object = chunk_object = "text_completion"

    def __init__(self, options: Options, accepted: Accepted) -> None:
        super().__init__(options, accepted)
        request, table = accepted.request, accepted.codec.token_bytes
        settings = request.logprobs or 0, options.tokens_as_ids, not request.skip_special_tokens
        self._logprobs = [CompletionLogprobs(table, *settings) for _ in range(request.num_replies)]
        self._offsets: dict[int, Sequence[int]] = {}  # by the index of a prompt that came as text

    async def prepare(self, gateway: Gateway) -> None:
        request = self._request
        if not request.echo or request.logprobs is None:
            return
        texts = {index: it.text for index, it in enumerate(request.prompts) if it.text}

        def find_offsets() -> None:
            for index, text in texts.items():
                ids = request.prompts[index].token_ids
                self._offsets[index] = text_offsets(text, ids, request.policy.codec)

        if texts:
            await gateway.off_loop(find_offsets, sum(map(len, texts.values())))

    def _content(self, piece: Completion, is_first: bool, streamed: bool) -> Json:
        request = self._request
        content: Json = {"text": piece.prompt_text + piece.text, "logprobs": None}
        if piece.logprobs_mode:
            offsets = self._offsets.get(piece.index // request.n)
            with_prompt = is_first and request.echo
            content["logprobs"] = self._logprobs[piece.index].describe(piece, with_prompt, offsets)
        if is_first and request.return_token_ids:
            content["prompt_token_ids"] = piece.prompt_token_ids
        if is_first and self._options.prompt_logprobs:
            content["prompt_logprobs"] = prompt_logprobs(piece.prompt_logprobs)
        return content


class OnePromptRenderer(ChoicesRenderer):
    """Gives the ids and logprobs of a request's one prompt once, beside the choices."""

    def __init__(self, options: Options, accepted: Accepted) -> None:
        super().__init__(options, accepted)
        request = accepted.request
        self._of_prompt: Json = {}  # for the next envelope
        if request.return_token_ids:
            self._of_prompt["prompt_token_ids"] = request.prompts[0].token_ids
        self._owes_prompt_logprobs = options.prompt_logprobs

    def whole(self, replies: Iterable[Completion]) -> Iterator[bytes]:
        if self._owes_prompt_logprobs:
            first = next(rest := iter(replies))
            self._take_prompt_logprobs(first)
            replies = chain([first], rest)
        return super().whole(replies)

    def piece_events(self, piece: Completion) -> Iterable[Event]:
        if self._owes_prompt_logprobs:
            self._take_prompt_logprobs(piece)
        return super().piece_events(piece)

    def _take_prompt_logprobs(self, first: Completion) -> None:
        self._of_prompt["prompt_logprobs"] = prompt_logprobs(first.prompt_logprobs)
        self._owes_prompt_logprobs = False

    def _envelope(self, kind: str, choices: Iterable[Json]) -> Json:
        envelope = super()._envelope(kind, choices)
        if self._of_prompt:
            envelope, self._of_prompt = envelope | self._of_prompt, {}
        return envelope


class ChatRenderer(OnePromptRenderer):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, options: Options, accepted: Accepted) -> None:
        super().__init__(options, accepted)
        self._empty_message: Json = {"role": "assistant", "refusal": None}
        if self._parses_thinking:
            self._empty_message |= dict.fromkeys(_THINKING_FIELDS)

    def opening_events(self) -> list[Event]:
        """Returns a chunk with the role for each choice.

        OpenAI's client must meet the choices in order, and their first tokens come in any.
        """
        delta = {**self._empty_message, "content": None if self._request.prompts[0].tools else ""}
        logprobs = None if self._request.logprobs is None else _NO_LOGPROBS
        opening = {"delta": delta, "logprobs": logprobs, "finish_reason": None}
        indices = range(self._request.num_replies)
        self._started.update(indices)
        return [self._chunk({"index": index, **opening}) for index in indices]

    def _content(self, piece: Completion, is_first: bool, streamed: bool) -> Json:
        message: Json = {}
        if not streamed:
            message = {**self._empty_message, "content": None if piece.tool_calls else ""}
        if piece.reasoning_content:
            message |= dict.fromkeys(_THINKING_FIELDS, piece.reasoning_content)
        if piece.text:
            message["content"] = piece.text
        calls = (
            map(_call_delta, piece.tool_call_deltas) if streamed else map(_call, piece.tool_calls)
        )
        if listed := list(calls):
            message["tool_calls"] = listed
        logprobs = None
        if piece.logprobs_mode:
            logprobs = chat_logprobs(piece.logprobs, self._options.tokens_as_ids)
        return {"delta" if streamed else "message": message, "logprobs": logprobs}


def _counts(prompt: int, completion: int) -> Json:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }


def _call(call: ToolCall | ToolCallDelta) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _call_delta(delta: ToolCallDelta) -> Json:
    more = _call(delta) if delta.id else {"function": {"arguments": delta.arguments}}
    return {"index": delta.index, **more}
