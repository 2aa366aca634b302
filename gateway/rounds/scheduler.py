"""Decides what goes into each round on one verifier. It deals in counts, and does no I/O."""

from collections import deque
from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from gateway.config import BatchLimits
from gateway.rounds.budget import CallBudget
from seedspec.workers.paging import Paging


class Schedulable(Protocol):
    num_cached_tokens: int
    setup_size: int

    @property
    def tokens(self) -> Sized: ...

    @property
    def parked(self) -> bool: ...

    @property
    def leader(self) -> object: ...

    @property
    def num_recorded(self) -> int: ...


S = TypeVar("S", bound=Schedulable)


@dataclass(slots=True)
class Work(Generic[S]):
    """The sequence's next `num_tokens` uncached tokens."""

    sequence: S
    num_tokens: int
    samples: bool  # they reach its end, so the round will pick its next token
    num_recorded: int = 0  # of a replay's recorded tokens, those that follow as its draft


class Scheduler(Generic[S]):
    """Chooses each round's sequences and rows.

    First come, first served. When pages run out the youngest sequence gives up its own, so the
    oldest always makes progress.
    """

    def __init__(
        self,
        limits: BatchLimits,
        release: Callable[[S], None],
        lookahead: Callable[[S], int] | None = None,
    ) -> None:
        """`release` is called when the workers should forget a sequence. `lookahead` gives the
        drafted tokens that it can't do without, and so needs pages for.
        """
        self._limits = limits
        self._release = release
        self._lookahead = lookahead
        self._most_running = limits.max_batch_size
        self._paging = Paging(1)
        self._free_pages = 0
        self._chunk_tokens = limits.chunk_tokens(on_gpu=False)
        self.waiting: deque[S] = deque()
        self.running: list[S] = []  # oldest first
        self.on_preempt: Callable[[S], None] = lambda _: None

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def observe(self, paging: Paging, free_pages: int, on_gpu: bool = False) -> None:
        """Takes the verifier's word for its free pages: other gateways may be using it too."""
        self._paging, self._free_pages = paging, free_pages
        self._chunk_tokens = self._limits.chunk_tokens(on_gpu)

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def remove_if(self, condition: Callable[[S], bool]) -> None:
        before = len(self)
        self.waiting = deque(sequence for sequence in self.waiting if not condition(sequence))
        for sequence in list(filter(condition, self.running)):
            self._evict(sequence)
        most, eased = self._limits.max_batch_size, self._most_running + before - len(self)
        self._most_running = min(eased, most) if self.waiting else most

    def take_waiting(self) -> list[S]:
        """Removes and returns the waiting sequences.

        They hold nothing, so it is safe during a round.
        """
        taken, self.waiting = list(self.waiting), deque()
        return taken

    def take_all(self) -> list[S]:
        """Removes and returns all the sequences, oldest first."""
        running = list(self.running)
        for sequence in running:
            self._evict(sequence)
        return running + self.take_waiting()

    def preempt(self, sequence: S) -> None:
        """Frees a sequence's pages, and queues it ahead of those that have not started."""
        self._evict(sequence)
        self.waiting.appendleft(sequence)
        self.on_preempt(sequence)

    def shed(self) -> None:
        """Runs fewer sequences until some end, for a drafter that they all need and that is out of
        room.
        """
        self.preempt(self.running[-1])
        self._most_running = max(len(self.running), 1)

    def schedule(self) -> list[Work[S]]:
        while (spare := self._free_pages - sum(map(self._pages_owed, self.running))) < 0:
            self.preempt(self.running[-1])
        self._admit(spare)

        # Decoding rows always run. Prefills and replays share what the chunk allows, oldest first.
        # A prefill waits while its leader is filling pages that it can then share.
        batch, budget = [], CallBudget(self._chunk_tokens, decoding_tokens=1)
        prefilling, size = set[object](), self._paging.page_size
        for sequence in self.running:
            cached, length = sequence.num_cached_tokens, len(sequence.tokens)
            uncached = length - cached
            if uncached > 1 and cached // size < (length - 1) // size:
                prefilling.add(sequence)
            if sequence.parked or (cached == 0 and sequence.leader in prefilling):
                continue
            if count := budget.grant(cached, uncached, sequence.setup_size):
                work = Work(sequence, count, count == uncached)
                if work.samples and (recorded := sequence.num_recorded):
                    work.num_recorded = budget.take(recorded)
                batch.append(work)
        return batch

    def _admit(self, spare: int) -> None:
        while self.waiting and len(self.running) < self._most_running:
            spare -= self._pages_owed(self.waiting[0])
            # Each running sequence keeps a page to grow into, or the newcomer's prefill would
            # soon be thrown away.
            if spare < len(self.running):
                return
            self.running.append(self.waiting.popleft())

    def _pages_owed(self, sequence: S) -> int:
        """Returns the further pages that it needs for its next round."""
        cached, ahead = (
            sequence.num_cached_tokens,
            self._lookahead(sequence) if self._lookahead else 0,
        )
        peak = self._paging.peak(cached, len(sequence.tokens) + ahead, self._chunk_tokens + ahead)
        return peak - self._paging.held(cached)

    def _evict(self, sequence: S) -> None:
        self.running.remove(sequence)
        # Too hopeful if it shares pages. The verifier then says that there is no room.
        self._free_pages += self._paging.held(sequence.num_cached_tokens)
        sequence.num_cached_tokens = 0
        self._release(sequence)
