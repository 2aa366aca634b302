"""The order in which waiting sequences get to run: by priority, and then request by request."""

import itertools
import time
from bisect import insort
from collections import deque
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, NamedTuple, Protocol, TypeVar

# The replies that a request may start before it goes to the back of the queue. An RL group starts
# together, and so shares its prompt's pages.
TURN = 16


class Schedulable(Protocol):
    num_cached_tokens: int
    setup_size: int
    grammar_bytes: int
    priority: int

    @property
    def request_key(self) -> object:
        """What it has in common with its request's other replies, and with no others."""

    @property
    def tokens(self) -> Sized: ...

    @property
    def parked(self) -> bool: ...

    @property
    def leader(self) -> object: ...

    @property
    def num_recorded(self) -> int: ...


S = TypeVar("S", bound=Schedulable)


def num_unread(sequence: Schedulable) -> int:
    """Returns the rows that the verifier has yet to run before the sequence only decodes."""
    return len(sequence.tokens) - sequence.num_cached_tokens + sequence.num_recorded


class Ticket(NamedTuple):
    """A place in the queue. The least goes first."""

    priority: int
    number: int
    issued_at: float


@dataclass(eq=False, slots=True)
class Request(Generic[S]):
    """One request's sequences on one verifier."""

    ticket: Ticket
    waiting: deque[S] = field(default_factory=deque)
    num_waiting_tokens: int = 0
    num_running: int = 0
    num_started: int = 0  # on this ticket
    num_yielded_pages: int = 0  # to shorter requests, while its next sequence did not fit


class Queue(Generic[S]):
    """Holds the waiting sequences, and counts each request's running ones."""

    def __init__(self) -> None:
        self.line: list[Request[S]] = []  # those with a waiting sequence, by ticket
        self._requests: dict[object, Request[S]] = {}
        self._numbers = itertools.count()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[S]:
        return itertools.chain.from_iterable([request.waiting for request in self.line])

    def request_of(self, sequence: S) -> Request[S]:
        return self._requests[sequence.request_key]

    def add(self, sequence: S) -> None:
        request = self._requests.get(sequence.request_key)
        if request is None or not request.waiting:
            ticket = self._new_ticket(sequence.priority)
            request = request or self._requests.setdefault(sequence.request_key, Request(ticket))
            self._enter_line(request, ticket)
        request.waiting.append(sequence)
        self._count(request, sequence, 1)

    def start(self, request: Request[S]) -> tuple[S, Ticket]:
        """Takes a request's next sequence to run. Returns it, and the ticket that it runs on."""
        sequence, ticket = request.waiting.popleft(), request.ticket
        self._count(request, sequence, -1)
        request.num_running += 1
        request.num_started += 1
        request.num_yielded_pages = 0
        if not request.waiting:
            self.line.remove(request)
        elif request.num_started == TURN:
            self.send_back(request)
        return sequence, ticket

    def send_back(self, request: Request[S]) -> None:
        """Ends a waiting request's turn."""
        self.line.remove(request)
        self._enter_line(request, self._new_ticket(request.ticket.priority))

    def put_back(self, sequence: S, ticket: Ticket) -> None:
        """Queues a preempted sequence first of its request's, on the ticket that it ran on."""
        request = self.request_of(sequence)
        if request.waiting:
            self.line.remove(request)
            ticket = min(ticket, request.ticket)
        self._enter_line(request, ticket)
        request.num_running -= 1
        request.waiting.appendleft(sequence)
        self._count(request, sequence, 1)

    def end(self, sequence: S) -> None:
        """Forgets a sequence that was running."""
        request = self.request_of(sequence)
        request.num_running -= 1
        if not (request.num_running or request.waiting):
            del self._requests[sequence.request_key]

    def remove_if(self, condition: Callable[[S], bool]) -> list[S]:
        """Removes and returns the waiting sequences that meet the condition."""
        if not (removed := list(filter(condition, self))):
            return []
        gone = set(removed)
        for sequence in removed:
            self._count(self.request_of(sequence), sequence, -1)
        for key in {sequence.request_key for sequence in removed}:
            request = self._requests[key]
            request.waiting = deque(it for it in request.waiting if it not in gone)
            if not (request.num_running or request.waiting):
                del self._requests[key]
        self.line = [request for request in self.line if request.waiting]
        return removed

    def _new_ticket(self, priority: int) -> Ticket:
        return Ticket(priority, next(self._numbers), time.monotonic())

    def _enter_line(self, request: Request[S], ticket: Ticket) -> None:
        request.ticket, request.num_started = ticket, 0
        insort(self.line, request, key=attrgetter("ticket"))

    def _count(self, request: Request[S], sequence: S, sign: int) -> None:
        request.num_waiting_tokens += sign * num_unread(sequence)
        self._length += sign
