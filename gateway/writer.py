"""Turns verified tokens into pieces of text, while the workers run the next round."""

import asyncio

from gateway.sequence import Sequence

# A piece costs far more to send than a token does to verify. After making some, the writer rests
# this long for each, so that streaming leaves most of the event loop to the rounds. Tokens that
# come meanwhile share their reply's next piece. A reply's first and last never wait.
_SECONDS_PER_PIECE = 0.25e-3


class Writer:
    """It runs only when a lane waits, and a lane next waits once it has sent its next call."""

    def __init__(self) -> None:
        self._urgent: list[Sequence] = []
        self._waiting: dict[Sequence, None] = {}  # in order
        self._is_resting = False
        self._wanted = asyncio.Event()

    def add(self, sequence: Sequence) -> None:
        """For a sequence that has committed tokens."""
        if sequence.finished or not sequence.reply.num_tokens:
            self._urgent.append(sequence)
            self._wanted.set()
        else:
            self._waiting[sequence] = None
            if not self._is_resting:
                self._wanted.set()

    async def run(self) -> None:
        """Runs until it is cancelled."""
        loop = asyncio.get_running_loop()
        try:
            while True:
                await self._wanted.wait()
                self._wanted.clear()
                if self._waiting and not self._is_resting:
                    if len(self._waiting) > 4:  # a timer is no finer than a millisecond
                        self._is_resting = True
                        loop.call_later(_SECONDS_PER_PIECE * len(self._waiting), self._end_rest)
                    self._urgent += self._waiting
                    self._waiting.clear()
                self._write_urgent()
        finally:
            self._write_urgent()

    def _write_urgent(self) -> None:
        sequences, self._urgent = self._urgent, []
        for sequence in sequences:
            sequence.write()

    def _end_rest(self) -> None:
        self._is_resting = False
        self._wanted.set()
