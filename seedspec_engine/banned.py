"""The tokens that `allowed_token_ids` and `bad_words` rule out."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from seedspec.workers.sampling import Constraints


class BannedTokens:
    """Follows one reply, and says which tokens may come next."""

    def __init__(self, constraints: Constraints, vocab_size: int) -> None:
        self._allowed_ids, self._vocab_size = constraints.allowed_token_ids, vocab_size
        self._endings = defaultdict[tuple[int, ...], list[int]](list)  # by the tokens before them
        for *first, last in constraints.bad_words:
            self._endings[tuple(first)].append(last)
        self._whole_words = self._endings.pop((), [])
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

    @cached_property
    def _usual(self) -> NDArray[np.bool_]:
        """It is made late, since a drafter that masks nothing may claim any size of vocabulary."""
        usual = np.full(self._vocab_size, not self._allowed_ids)
        usual[np.asarray(self._allowed_ids, np.intp)] = True
        usual[self._whole_words] = False
        return usual
