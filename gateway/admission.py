"""Bounds the work that a gateway holds, so that past it a request is refused at once."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager

import grpc

from gateway.config import RequestLimits
from gateway.validation.request import ValidRequest
from seedspec.errors import QUEUE_IS_FULL, InvalidRequestError, RequestError

MAX_HELD_TOKENS = 1 << 23  # prompt tokens, counted once for each reply: about 700 MB
_READ_SECONDS = 60.0


class Admission:
    def __init__(self, limits: RequestLimits) -> None:
        self._most_replies = limits.max_queue
        self._replies = 0
        self._tokens = 0
        self._requests = 0
        self.draining = False

    @property
    def is_idle(self) -> bool:
        return self._requests == 0

    @contextmanager
    def in_progress(self) -> Iterator[None]:
        """Counts a request for as long as it lasts, or refuses it.

        A request is refused here, if it can be, before any work is spent on it.
        """
        if self.draining:
            raise RequestError(grpc.StatusCode.UNAVAILABLE, "the gateway is shutting down")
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

    @asynccontextmanager
    async def generating(self, request: ValidRequest) -> AsyncIterator[Callable[[], None]]:
        """Gives what to call when the replies have all ended. From then on a client that is still
        reading holds one place in the queue, and not for long.
        """
        try:
            with ExitStack() as running, ExitStack() as reading:
                running.enter_context(self.holding(request.num_replies, request.num_prompt_tokens))
                async with asyncio.timeout(None) as deadline:

                    def on_settled() -> None:
                        if deadline.when() is None:
                            running.close()
                            reading.enter_context(self.holding(1, 0))
                            deadline.reschedule(asyncio.get_running_loop().time() + _READ_SECONDS)

                    yield on_settled
        except TimeoutError as error:
            cause = f"the reply was still unread {_READ_SECONDS:g} seconds after its end"
            raise RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, cause) from error

    def _require_room(self, replies: int, tokens: int) -> None:
        if replies > self._most_replies:  # a retry would not help
            problem = f"{replies} replies are more than the queue's {self._most_replies}"
            raise InvalidRequestError("n", problem)
        for held, wanted, most, what in [
            (self._replies, replies, self._most_replies, "replies"),
            (self._tokens, tokens, MAX_HELD_TOKENS, "prompt tokens"),
        ]:
            if held + wanted > most:
                raise RequestError(
                    grpc.StatusCode.RESOURCE_EXHAUSTED,
                    f"{QUEUE_IS_FULL}: it holds {held} of {most} {what}; try again later",
                )
