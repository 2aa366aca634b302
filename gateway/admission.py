"""Bounds the work that a gateway holds, so that past it a request is refused at once."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import grpc

from gateway.config import RequestLimits
from gateway.memory import MemoryBudget, queue_is_full
from gateway.validation.request import ValidRequest
from seedspec.errors import InvalidRequestError, RequestError

MAX_HELD_TOKENS = 1 << 23  # prompt tokens, counted once for each reply: about 150 MB


class Admission:
    def __init__(self, limits: RequestLimits) -> None:
        self._most_replies = limits.max_queue
        self._replies = 0
        self._tokens = 0
        self._requests = 0
        self.draining = False
        # An upload that has stalled is the oldest. The oldest output is the nearest to its end,
        # and if it went, clients that retry could keep each other from ever finishing.
        self.input = MemoryBudget(limits.input_bytes, "requests", spares_oldest=False)
        self.output = MemoryBudget(limits.output_bytes, "output", spares_oldest=True)

    @property
    def is_idle(self) -> bool:
        return self._requests == 0

    @contextmanager
    def in_progress(self, needs_room: bool = True) -> Iterator[None]:
        """Counts a request for as long as it lasts, or refuses it.

        A request is refused here, if it can be, before any work is spent on it.
        """
        if self.draining:
            raise RequestError(grpc.StatusCode.UNAVAILABLE, "the gateway is shutting down")
        if needs_room:
            self._require_room(1, 0)
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    @contextmanager
    def holding(self, replies: int, tokens: int) -> Iterator[None]:
        self._require_room(replies, tokens)
        self._replies, self._tokens = self._replies + replies, self._tokens + tokens
        try:
            yield
        finally:
            self._replies, self._tokens = self._replies - replies, self._tokens - tokens

    @contextmanager
    def generating(self, request: ValidRequest) -> Iterator[Callable[[], None]]:
        """Gives what to call, once, when the replies have all ended. From then on a client that is
        still reading holds one place in the queue, and each of its prompts once.
        """
        with ExitStack() as held:
            held.enter_context(self.holding(request.num_replies, request.num_prompt_tokens))

            def on_settled() -> None:
                held.close()
                held.enter_context(self.holding(1, request.num_prompt_tokens // request.n))

            yield on_settled

    def _require_room(self, replies: int, tokens: int) -> None:
        if replies > self._most_replies:  # a retry would not help
            problem = f"{replies} replies are more than the queue's {self._most_replies}"
            raise InvalidRequestError("n", problem)
        for held, wanted, most, what in [
            (self._replies, replies, self._most_replies, "replies"),
            (self._tokens, tokens, MAX_HELD_TOKENS, "prompt tokens"),
        ]:
            if held + wanted > most:
                raise queue_is_full(f"{held} of {most} {what}")
