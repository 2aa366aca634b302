"""Ends a reply's thinking when its budget is spent. worker.proto has the rule."""

import re
from collections.abc import Sequence

from seedspec.model.token_bytes import TokenBytes
from seedspec.workers.sampling import ThinkingBudget

# A grammar takes the closer only after a whole character, which may need so many more tokens.
MOST_CONTINUATION_BYTES = 3

_LEAD = re.compile(rb"[ \n]{0,2}")


class ThinkingCounter:
    """Counts the tokens of a reply's thinking. It can be rolled back, as drafts need."""

    def __init__(self, budget: ThinkingBudget, token_bytes: TokenBytes) -> None:
        self._budget, self._token_bytes = budget, token_bytes
        self._text = bytearray()
        self._ends = [0]  # of the text, after each number of tokens
        self._first_byte = 0  # of the thinking
        # Each is a number of tokens: those that it took to open the thinking, and to be past it.
        self._opened_at: int | None = None if budget.opener else 0
        self._closed_at: int | None = None

    @property
    def is_nearly_spent(self) -> bool:
        """Whether it is thinking, and a character that it began now might not be finished."""
        if self._opened_at is None or self._closed_at is not None:
            return False
        return self._opened_at + self._budget.num_tokens - self._length <= MOST_CONTINUATION_BYTES

    @property
    def forced_token(self) -> int | None:
        """The token that must come next, if the budget has been spent."""
        if self._opened_at is None:
            return None
        spent_at, forced = self._opened_at + self._budget.num_tokens, self._budget.forced_token_ids
        if self._closed_at is not None and self._closed_at <= spent_at:
            return None
        return (
            forced[self._length - spent_at] if 0 <= self._length - spent_at < len(forced) else None
        )

    @property
    def is_over(self) -> bool:
        """Whether no token will ever be forced in this reply."""
        return self._closed_at is not None and self.forced_token is None

    def set_reply(self, start: int, tail: Sequence[int]) -> None:
        """Keeps the reply's first `start` tokens, and adds `tail`."""
        del self._ends[start + 1 :]
        del self._text[self._ends[-1] :]
        if self._closed_at is not None and self._closed_at > start:
            self._closed_at = None
        if self._opened_at is not None and self._opened_at > start:
            self._opened_at = None
        for token in tail:
            if self._closed_at is None:
                self._read(token)
            else:
                self._ends.append(len(self._text))

    @property
    def _length(self) -> int:
        return len(self._ends) - 1

    def _read(self, token: int) -> None:
        budget, text, data = self._budget, self._text, self._token_bytes[token]
        if self._token_bytes.is_special(token):
            data = b"\xff" + data
            data *= data in budget.opener or data in budget.closer  # others add no text
        seen = len(text)
        text += data
        self._ends.append(len(text))
        if self._opened_at is None:
            lead = _LEAD.match(text)
            start = lead.end() if lead else 0
            if not text.startswith(budget.opener, start):
                if not budget.opener.startswith(text[start:]):
                    self._closed_at = self._length
                return
            self._opened_at, self._first_byte = self._length, start + len(budget.opener)
        if text.find(budget.closer, max(self._first_byte, seen - len(budget.closer) + 1)) >= 0:
            self._closed_at = self._length
