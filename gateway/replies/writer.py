"""Turns verified tokens into pieces of text, while the workers run the next round."""

import asyncio
import time

from gateway.rounds.sequence import Sequence

# Sending a piece costs many times what scheduling a token does. So after many are sent, the writer
# rests this many times as long as they took, which leaves the event loop to the rounds. Tokens
# that come meanwhile share their reply's next piece. A reply's first and last never wait.
_REST_RATIO = 6
_LONGEST_REST_SECONDS = 0.1
_FEW = 4  # replies: up to so many get a piece for each round, however fast the rounds are


class Writer:
    """Makes replies' text while the workers are busy.

    It runs only when a lane waits, and a lane next waits once it has sent its next round.
    """

    def __init__(self) -> None:
        self._urgent: list[Sequence] = []
        self._waiting: dict[Sequence, None] = {}  # in order
        self._is_resting = False
        self._wanted = asyncio.Event()

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence whose newly committed tokens need their text."""
        if sequence.finished or not sequence.reply.num_tokens:
            self._urgent.append(sequence)
            self._wanted.set()
        else:
            self._waiting[sequence] = None
            if not self._is_resting:
                self._wanted.set()

    async def run(self) -> None:
        """Runs until it is cancelled."""
        try:
            while True:
                await self._wanted.wait()
                self._wanted.clear()
                self._write_urgent()
                if self._waiting and not self._is_resting:
                    await self._write_waiting()
        finally:
            self._write_urgent()

    def _write_urgent(self) -> None:
        sequences, self._urgent = self._urgent, []
        for sequence in sequences:
            sequence.write()

    async def _write_waiting(self) -> None:
        sequences, self._waiting = self._waiting, {}
        self._is_resting = len(sequences) > _FEW
        start = time.thread_time() if self._is_resting else 0.0
        for sequence in sequences:
            sequence.write()
        if self._is_resting:
            await asyncio.sleep(0)  # the fronts send them
            rest = min(_REST_RATIO * (time.thread_time() - start), _LONGEST_REST_SECONDS)
            asyncio.get_running_loop().call_later(rest, self._end_rest)

    def _end_rest(self) -> None:
        self._is_resting = False
        if self._waiting:
            self._wanted.set()
