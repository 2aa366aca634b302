"""The tokens that `allowed_token_ids` and `bad_words` rule out."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from seedspec.workers.sampling import Constraints


class BannedTokens:
    """Follows one reply, and says which tokens may come next."""

    def __init__(self, constraints: Constraints, vocab_size: int) -> None:
        self._usual = np.full(vocab_size, not constraints.allowed_token_ids)
        self._usual[np.asarray(constraints.allowed_token_ids, np.intp)] = True
        self._endings = defaultdict[tuple[int, ...], list[int]](list)  # by the tokens before them
        for *first, last in constraints.bad_words:
            self._endings[tuple(first)].append(last)
        self._usual[self._endings.pop((), [])] = False
        self._lengths = sorted(set(map(len, self._endings)))
        self._reply: list[int] = []

    def set_reply(self, start: int, tail: Sequence[int]) -> None:
        """Keeps the reply's first `start` tokens, and adds `tail`."""
        self._reply[start:] = tail

    def permitted(self) -> NDArray[np.bool_]:
        permitted = self._usual.copy()
        for length in self._lengths:
            if len(self._reply) >= length:
                permitted[self._endings.get(tuple(self._reply[-length:]), [])] = False
        return permitted
