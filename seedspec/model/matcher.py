"""One llguidance matcher, with a lexer of its own."""

import math
import re
import time
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from seedspec.errors import SeedspecError, one_line

Allowed = tuple[NDArray[np.bool_], bool]  # which tokens may follow, and whether the reply may end


class GrammarError(SeedspecError):
    """A grammar is invalid, allows no token, or has outgrown llguidance's limits."""


class Matcher:
    """An llguidance matcher that follows a reply one token at a time, with a mask after each.

    Only a mask refills the lexer's fuel, so tokens that are consumed together would share one
    mask's. Fuel pays for what the lexer has not yet built, so it lasts longer after a rollback.
    """

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._mask = matcher.compute_bitmask()
        self.tokens: list[int] = []
        self.num_shared = 0  # of its first tokens, which are known to be the reply's
        self.has_rolled_back = False

    @property
    def has_failed(self) -> bool:
        """Whether there is no mask after its tokens. It then never moves again."""
        return self._matcher.is_error()

    def compare(self, reply: Sequence[int], start: int) -> None:
        """Updates `num_shared` for a reply that has changed from `start` on."""
        shared, most = min(self.num_shared, start), min(len(self.tokens), len(reply))
        while shared < most and self.tokens[shared] == reply[shared]:
            shared += 1
        self.num_shared = shared

    def roll_back(self) -> None:
        """Drops the tokens that are not the reply's."""
        if excess := len(self.tokens) - self.num_shared:
            self._matcher.rollback(excess)
            del self.tokens[-excess:]
            self.has_rolled_back = True
            # llguidance keeps its last mask by parser row number, even through a rollback, and
            # would give it out for another row of that number. This one is of a row that stays.
            self._mask = self._matcher.compute_bitmask()

    def advance(self, reply: Sequence[int], end: int, deadline: float = math.inf) -> None:
        """Consumes the reply's tokens up to `end`, until it fails or the deadline has passed."""
        while len(self.tokens) < end and not self.has_failed:
            self.tokens.append(reply[len(self.tokens)])
            self.num_shared = len(self.tokens)
            self._matcher.consume_tokens(self.tokens[-1:])
            self._mask = self._matcher.compute_bitmask()
            if time.monotonic() > deadline:
                return

    def allowed(self) -> Allowed:
        """Returns what may follow its tokens. Raises GrammarError if it has failed."""
        if self.has_failed:
            raise _error_of(self._matcher)
        bits = np.unpackbits(np.frombuffer(self._mask, np.uint8), bitorder="little").view(np.bool_)
        return bits[: self._vocab_size], bool(bits[self._vocab_size])


def _error_of(matcher: LLMatcher) -> GrammarError:
    """Less the place in the grammar's text, which the user has never seen."""
    message = re.sub(
        r"^at \d+\(\d+\): |\n +\d+ \| .*|<non-verbose/>", "", matcher.get_error(), flags=re.S
    )
    if cause := re.search(r"\nerror: (.*)", message):  # after a quotation of the whole regex
        message = cause[1]
    if message.startswith("panic"):  # a backtrace follows
        message = "it is too complex for llguidance"
    return GrammarError("no text fits it" if "NoExtension" in message else one_line(message))
