"""A reply as blocks of thinking, text and tool calls, in the order that the model wrote them.

The Responses API calls them output items, and the Messages API content blocks.
"""

import io
import json
from abc import abstractmethod
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple, TypeAlias

from gateway.fronts.http.encoding import encode_in_parts
from gateway.fronts.http.events import Event
from gateway.fronts.http.routes import Accepted, Json, Renderer
from gateway.replies.reader import ReplyReader
from gateway.thinking.styles import CHANNELS
from seedspec.types import Completion, TokenOrigin

Kind: TypeAlias = Literal["thinking", "text", "call"]

_TOKENS_AT_ONCE = 256


class Label(NamedTuple):
    """Tells a block from its neighbours."""

    kind: Kind
    call_id: str = ""
    name: str = ""


THINKING, TEXT = Label("thinking"), Label("text")


@dataclass
class Block:
    index: int
    label: Label
    text: io.StringIO = field(default_factory=io.StringIO)  # of a call, its arguments


class BlockRenderer(Renderer):
    """Writes a request's one reply. A whole response is what its events add up to.

    It keeps the reply to its end, so the context's length bounds its memory.
    """

    def __init__(self, accepted: Accepted) -> None:
        self._id, self._request, self._model, codec = accepted
        self._prompt = prompt = self._request.prompts[0]
        self._blocks: list[Block] = []
        self._last_piece: Completion | None = None
        self._token_ids = array("I")
        self._origins: list[TokenOrigin] = []
        # A piece does not say in which order its thinking, text and calls came. Where they may
        # alternate, its tokens are read again, so that blocks don't depend on where it was cut.
        self._may_alternate = bool(
            prompt.tools or (prompt.thinking and prompt.thinking.style == CHANNELS)
        )
        self._reader = ReplyReader(self._request, 0, codec) if self._may_alternate else None
        self._call = Label("call")

    def whole(self, replies: Iterable[Completion]) -> Iterator[bytes]:
        for reply in replies:
            for _ in self._steps(reply):
                yield b""  # other requests may have a turn
            yield from encode_in_parts(self._response())

    def piece_events(self, piece: Completion) -> Iterator[Event]:
        for events in self._steps(piece):
            yield from events

    @abstractmethod
    def _response(self) -> Json:
        """Returns the response as far as it has come."""

    @abstractmethod
    def _start(self, block: Block) -> Iterable[Event]: ...

    @abstractmethod
    def _extend(self, block: Block, text: str) -> Iterable[Event]:
        """Returns the events for text that the block has just gained."""

    @abstractmethod
    def _stop(self, block: Block) -> Iterable[Event]: ...

    def _finish(self) -> Iterator[Event]:
        for block in self._blocks[-1:]:
            yield from self._stop(block)

    def _steps(self, piece: Completion) -> Iterator[list[Event]]:
        """Takes a piece, and yields its events in groups that each take little time."""
        if self._request.return_token_ids:
            self._token_ids.extend(piece.token_ids)
        self._origins += piece.origins
        for parts in self._parts_of(piece):
            yield [
                event
                for label, run in groupby(parts, key=lambda part: part[0])
                for event in self._add(label, "".join(text for _, text in run))
            ]
        if piece.finish_reason:
            self._last_piece = piece
            yield list(self._finish())

    def _parts_of(self, piece: Completion) -> Iterator[Iterable[tuple[Label, str]]]:
        if (reader := self._reader) is None:
            yield [it for it in [(THINKING, piece.reasoning_content), (TEXT, piece.text)] if it[1]]
            return
        for start in range(0, len(piece.token_ids), _TOKENS_AT_ONCE):
            tokens = piece.token_ids[start : start + _TOKENS_AT_ONCE]
            yield (part for token in tokens for part in self._read(reader, token))

    def _read(self, reader: ReplyReader, token: int) -> Iterator[tuple[Label, str]]:
        thought, text = reader.read(token)
        deltas, _ = reader.calls.take()
        yield from ((self._call, it.arguments) for it in deltas if not it.id)
        if thought:
            yield THINKING, thought
        if text:
            yield TEXT, text
        for delta in deltas:
            if delta.id:
                self._call = Label("call", delta.id, delta.name)
                yield self._call, delta.arguments

    def _add(self, label: Label, text: str) -> Iterator[Event]:
        blocks = self._blocks
        if not blocks or blocks[-1].label != label:
            if blocks:
                yield from self._stop(blocks[-1])
            blocks.append(Block(len(blocks), label))
            yield from self._start(blocks[-1])
        if text:
            blocks[-1].text.write(text)
            yield from self._extend(blocks[-1], text)

    def _identity(self) -> Json:
        return {
            "id": self._id,
            "model": self._model.name,
            "system_fingerprint": self._model.fingerprint,
            "seed": self._prompt.seed,
        }

    def _extras(self) -> Json:
        """Returns what the request asked for beyond the API's own fields, once it has ended."""
        extras: Json = {}
        if self._last_piece is None:
            return extras
        if self._request.return_token_ids:
            extras.update(prompt_token_ids=self._prompt.token_ids, token_ids=self._token_ids)
        if self._request.return_origins:
            extras["origins"] = (each._asdict() for each in self._origins)
        if self._last_piece.receipt:
            extras["receipt"] = json.loads(self._last_piece.receipt)
        return extras
