"""A request's replies as OpenAI's objects, whole or in chunks."""

import json
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from gateway.fronts.http.encoding import Nested, encode_in_parts
from gateway.fronts.http.errors import describe
from gateway.fronts.http.events import Event
from gateway.fronts.http.logprobs import CompletionLogprobs, chat_logprobs
from gateway.fronts.http.routes import Accepted, Json, Renderer
from seedspec.errors import RequestError
from seedspec.types import Completion, ToolCall

_ASSISTANT = {"role": "assistant", "refusal": None}
_NO_LOGPROBS: Json = {"content": [], "refusal": None}


@dataclass(frozen=True)
class Options:
    """What a body asks of its response's shape."""

    include_usage: bool


class ChoicesRenderer(Renderer):
    """What the two routes' responses share."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, options: Options, accepted: Accepted) -> None:
        request_id, request, model, _ = accepted
        self._options, self._request = options, request
        self._started: set[int] = set()
        self._usage: Counter[str] = Counter()
        self._header: Json = {
            "id": request_id,
            "created": int(time.time()),
            "model": model.name,
            "system_fingerprint": model.fingerprint,
            "seed": request.sampling.seed,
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
        shown = (
            piece.text or piece.tool_calls or piece.logprobs or piece.origins or piece.finish_reason
        )
        if not (shown or self._request.return_token_ids or piece.index not in self._started):
            return ()
        return [self._chunk(self._choice(piece, streamed=True))]

    def closing_events(self) -> Iterator[Event]:
        if self._options.include_usage:
            yield Event({**self._envelope(self.chunk_object, []), "usage": self._total_usage()})
        yield Event(b"[DONE]")

    def failure_event(self, error: RequestError) -> Event:
        return Event(describe(error)[1])  # with no [DONE], so that it can't pass for a whole reply

    def _chunk(self, choice: Json) -> Event:
        usage = {"usage": None} if self._options.include_usage else {}
        return Event(self._envelope(self.chunk_object, [choice]) | usage)

    @abstractmethod
    def _content(self, piece: Completion, is_first: bool, streamed: bool) -> Json:
        """Returns the fields of a choice in which the two routes differ."""

    def _choice(self, piece: Completion, streamed: bool) -> Json:
        is_first = piece.index not in self._started
        self._started.add(piece.index)
        if piece.logprobs_mode:
            self._header["logprobs_mode"] = piece.logprobs_mode
        if usage := piece.usage:
            if piece.index % self._request.n == 0:  # a prompt counts once, whatever n is
                self._usage.update(prompt=usage.prompt_tokens, cached=usage.cached_tokens)
            self._usage.update(
                completion=usage.completion_tokens,
                accepted=usage.accepted_draft_tokens,
                rejected=usage.rejected_draft_tokens,
            )
        content = self._content(piece, is_first, streamed)
        choice = {"index": piece.index, **content, "finish_reason": piece.finish_reason}
        if self._request.return_token_ids:
            choice["token_ids"] = piece.token_ids
        if self._request.return_origins:
            choice["origins"] = (each._asdict() for each in piece.origins)
        if piece.receipt:
            choice["receipt"] = json.loads(piece.receipt)
        return choice

    def _envelope(self, kind: str, choices: Iterable[Json]) -> Json:
        return {**self._header, "object": kind, "choices": Nested(choices)}

    def _total_usage(self) -> Json:
        usage = self._usage
        return {
            "prompt_tokens": usage["prompt"],
            "completion_tokens": usage["completion"],
            "total_tokens": usage["prompt"] + usage["completion"],
            "prompt_tokens_details": {"cached_tokens": usage["cached"]},
            "completion_tokens_details": {
                "accepted_prediction_tokens": usage["accepted"],
                "rejected_prediction_tokens": usage["rejected"],
            },
        }


class CompletionRenderer(ChoicesRenderer):
    whole_object = chunk_object = "text_completion"

    def __init__(self, options: Options, accepted: Accepted) -> None:
        super().__init__(options, accepted)
        request = accepted.request
        self._logprobs = [
            CompletionLogprobs(request.prompt_of(index), accepted.codec.token_bytes)
            for index in range(request.num_replies)
        ]

    def _content(self, piece: Completion, is_first: bool, streamed: bool) -> Json:
        content: Json = {"text": piece.prompt_text + piece.text, "logprobs": None}
        if piece.logprobs_mode:
            with_prompt = is_first and self._request.echo
            content["logprobs"] = self._logprobs[piece.index].describe(piece, with_prompt)
        if is_first and self._request.return_token_ids:
            content["prompt_token_ids"] = piece.prompt_token_ids
        return content


class ChatRenderer(ChoicesRenderer):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, options: Options, accepted: Accepted) -> None:
        super().__init__(options, accepted)
        request = accepted.request
        self._num_calls = [0] * request.num_replies
        self._prompt_ids = request.prompts[0].token_ids if request.return_token_ids else None

    def opening_events(self) -> list[Event]:
        """Returns a chunk with the role for each choice.

        OpenAI's client must meet the choices in order, and their first tokens come in any.
        """
        delta = {**_ASSISTANT, "content": None if self._request.prompts[0].tools else ""}
        logprobs = None if self._request.logprobs is None else _NO_LOGPROBS
        opening = {"delta": delta, "logprobs": logprobs, "finish_reason": None}
        indices = range(self._request.num_replies)
        self._started.update(indices)
        return [self._chunk({"index": i, **opening}) for i in indices]

    def _content(self, piece: Completion, is_first: bool, streamed: bool) -> Json:
        message: Json = {"content": piece.text} if piece.text else {}
        if not streamed:
            message = {**_ASSISTANT, "content": None if piece.tool_calls else "", **message}
        if piece.tool_calls:
            message["tool_calls"] = [self._call(piece, call, streamed) for call in piece.tool_calls]
        logprobs = chat_logprobs(piece.logprobs) if piece.logprobs_mode else None
        return {"delta" if streamed else "message": message, "logprobs": logprobs}

    def _call(self, piece: Completion, call: ToolCall, streamed: bool) -> Json:
        place = {"index": self._num_calls[piece.index]} if streamed else {}
        self._num_calls[piece.index] += 1
        function = {"name": call.name, "arguments": call.arguments}
        return {**place, "id": call.id, "type": "function", "function": function}

    def _envelope(self, kind: str, choices: Iterable[Json]) -> Json:
        envelope = super()._envelope(kind, choices)
        if self._prompt_ids:  # once, beside the choices, where vLLM puts them
            envelope["prompt_token_ids"], self._prompt_ids = self._prompt_ids, None
        return envelope
