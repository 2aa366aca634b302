"""Which tokens a sequence may pick: `min_tokens`, and its grammar."""

import math
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from seedspec.model.grammar import GrammarCompiler, GrammarError
from seedspec.workers.sampling import Constraints
from seedspec_engine.backends.interface import Masks


class Masker:
    """Makes one sequence's masks, from its grammar and its `min_tokens`.

    A mask is a function of the reply before it, whether that is committed or only drafted.
    """

    def __init__(
        self, constraints: Constraints, vocab_size: int, grammars: GrammarCompiler | None
    ) -> None:
        """With no compiler, as in a drafter that has no tokenizer, a grammar masks nothing."""
        self._min_tokens = constraints.min_tokens
        self._end_tokens = list(constraints.end_token_ids)
        self._vocab_size = vocab_size
        grammar = constraints.grammar
        self._cursor = grammars.compile(grammar) if grammar and grammars else None

    @property
    def ready(self) -> bool:
        return self._cursor is None or self._cursor.done()

    def is_active(self, reply_length: int) -> bool:
        return self._cursor is not None or reply_length < self._min_tokens

    def masks(
        self, start: int, tail: Sequence[int], draft: Sequence[int] = (), seconds: float = math.inf
    ) -> Masks:
        """Returns the mask of the pick after the reply, and of that after each drafted token.

        It stops at the first token that is masked or would end the reply, or once `seconds` have
        passed, and raises GrammarError if even the first mask can't be had. The reply is the first
        `start` tokens of the last call's, and then `tail`.
        """
        deadline, rows = time.monotonic() + seconds, [self._allowed_after(start, tail)]
        for index, token in enumerate(draft, start + len(tail)):
            if not rows[-1][token] or token in self._end_tokens or time.monotonic() > deadline:
                break
            try:
                rows.append(self._allowed_after(index, [token]))
            except GrammarError:  # if the reply does get there, a later round raises it
                break
        padded = np.pad(np.stack(rows), [(0, 0), (0, -self._vocab_size % 32)])
        return np.packbits(padded, axis=1, bitorder="little").view(np.uint32)

    def _allowed_after(self, start: int, tail: Sequence[int]) -> NDArray[np.bool_]:
        if self._cursor is None:
            allowed, may_end = np.ones(self._vocab_size, np.bool_), True
        else:
            allowed, may_end = self._cursor.result().allowed_after(tail, start)
        allowed[self._end_tokens] = False
        # A grammar that is complete outranks min_tokens.
        if may_end and (start + len(tail) >= self._min_tokens or not allowed.any()):
            allowed[self._end_tokens] = True
        if not allowed.any():
            raise GrammarError("no token fits it")
        return allowed
