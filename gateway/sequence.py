"""A reply while it runs."""

import time
import uuid
from collections import abc

from gateway.observing.requests import ReplyWatch
from gateway.outbox import Outbox
from gateway.reply import ReplyBuilder
from gateway.validation.request import ValidRequest
from seedspec.errors import InvalidRequestError, RequestError
from seedspec.protocol import SequenceUpdate, Verdict
from seedspec.token_log import TokenLog

RETRY_SECONDS = 0.01  # for pages that other gateways hold, or a grammar that is being compiled


class Sequence:
    """The truth about one reply. `tokens` only ever grows, and only by verified tokens."""

    def __init__(
        self,
        request: ValidRequest,
        index: int,
        reply: ReplyBuilder,
        outbox: Outbox,
        watch: ReplyWatch,
    ) -> None:
        self.id = uuid.uuid4().hex
        self._prompt = request.prompt_of(index)
        self.tokens = TokenLog(self._prompt.token_ids)
        self.reply = reply
        self.num_cached_tokens = 0  # how many of `tokens` the verifier is believed to hold
        self.hidden_state = b""  # the one that produced the last token, if a drafter wants it
        self.leader: Sequence | None = None  # an older one, whose prompt's pages it will share
        self.num_lost_rounds = 0  # since its last token
        self.watch = watch
        self.arrived_at = time.monotonic()
        self.cache_salt = request.cache_salt
        self.is_replay = request.recorded is not None
        self._recorded = request.recorded or ()  # it is dropped where the reply parts from it
        self._ended = False
        self._setup = request.setup_of(index)
        self.setup_size = self._setup.size
        self._outbox = outbox
        self._parked_until = 0.0

    @property
    def ended(self) -> bool:
        """Finished, cancelled or failed. One reply's failure is its whole request's."""
        return self._ended or self._outbox.error is not None

    def cancel(self) -> None:
        self._ended = True

    @property
    def parked(self) -> bool:
        return time.monotonic() < self._parked_until

    def park(self, seconds: float = RETRY_SECONDS) -> None:
        """It sits out the rounds meanwhile."""
        self._parked_until = time.monotonic() + seconds

    @property
    def num_recorded(self) -> int:
        """The recorded tokens that are still to be drafted. The last needs no row."""
        return max(len(self._recorded) - self.reply.num_tokens - 1, 0)

    def recorded(self, count: int) -> tuple[int, ...]:
        return self._recorded[self.reply.num_tokens : self.reply.num_tokens + count]

    def update(self, offset: int, count: int) -> SequenceUpdate:
        """For a worker that holds `offset` tokens: the next `count`."""
        # A cached row gives no logits, which the last one must, and any that scores the prompt.
        first_needed = self.reply.first_unscored
        first_needed = len(self.tokens) - 1 if first_needed is None else first_needed
        return SequenceUpdate(
            sequence_id=self.id,
            offset=offset,
            prefix_hash=self.tokens.prefix_hash(offset),
            tokens=self.tokens[offset : offset + count],
            setup=self._setup if offset == 0 else None,
            reusable=self.tokens[:first_needed] if offset == 0 else (),
            traceparent=self.watch.traceparent,
        )

    def commit(self, verdict: Verdict, draft: abc.Sequence[int]) -> None:
        if self._recorded and self.recorded(len(verdict.tokens)) != tuple(verdict.tokens):
            self._recorded = ()
        piece = self.reply.commit(verdict, draft)
        self.tokens.extend(piece.token_ids)
        self.hidden_state, self.num_lost_rounds = verdict.hidden_state, 0
        self._ended = piece.finish_reason is not None
        self.watch.note_piece(piece)
        self._outbox.put(piece)

    def fail(self, error: RequestError) -> None:
        if not self.ended:
            self._outbox.fail(error)

    def fail_by_grammar(self, cause: str) -> None:
        field = self._prompt.grammar.field if self._prompt.grammar else "min_tokens"
        self.fail(InvalidRequestError(field, f"after {self.reply.num_tokens} tokens, {cause}"))
