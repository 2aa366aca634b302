"""Which tokens a sequence may pick: its grammar, `min_tokens`, banned tokens and thinking."""

import math
import sys
import time
import weakref
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from seedspec.model.grammar import GrammarCompiler, GrammarError
from seedspec.model.matcher import Allowed
from seedspec.workers.sampling import Constraints
from seedspec_engine.backends.interface import Masks
from seedspec_engine.banned import BannedTokens
from seedspec_engine.thinking import MOST_CONTINUATION_BYTES, ThinkingCounter


class Masker:
    """Makes one sequence's masks, from its constraints.

    A mask is a function of the reply before it, whether that is committed or only drafted.
    """

    def __init__(
        self, constraints: Constraints, vocab_size: int, grammars: GrammarCompiler | None
    ) -> None:
        """With no compiler, as in a drafter that has no tokenizer, a grammar and a thinking budget
        mask nothing.
        """
        self._min_tokens = constraints.min_tokens
        self._end_tokens = list(constraints.end_token_ids)
        self._vocab_size = vocab_size
        self._grammars = grammars
        bans = constraints.allowed_token_ids or constraints.bad_words
        self._banned = BannedTokens(constraints, vocab_size) if bans else None
        self._thinking: ThinkingCounter | None = None
        self._budget_span = range(0)  # the reply's lengths at which the budget may mask a token
        if grammars and (budget := constraints.thinking_budget):
            self._thinking = ThinkingCounter(budget, grammars.token_bytes)
            self._budget_span = range(budget.num_tokens - MOST_CONTINUATION_BYTES, sys.maxsize)
        grammar = constraints.grammar
        self._cursor = grammars.compile(grammar) if grammar and grammars else None
        if self._cursor:
            weakref.finalize(self, self._cursor.cancel)  # a released sequence leaves the queue

    @property
    def ready(self) -> bool:
        """Whether no other thread is compiling its grammar, or catching up in it."""
        if (cursor := self._cursor) is None:
            return True
        return cursor.done() and not (cursor.exception() is None and cursor.result().is_busy)

    def commit(self, start: int, tail: Sequence[int]) -> bool:
        """Takes the reply's committed tokens, given as to `masks`. Returns False if they are many,
        as after a failover, and another thread has begun to follow them through the grammar.
        """
        self._set_reply(start, tail)
        if self._thinking:
            end = start + len(tail) if self._thinking.is_over else sys.maxsize
            self._budget_span = range(self._budget_span.start, end)
        if self._cursor is None or self._cursor.exception():  # `masks` raises it
            return True
        return self._cursor.result().commit(tail, start)

    def confirm(self, num_accepted: int) -> int:
        """Returns how many of the last draft's accepted tokens stand. It is fewer where plain
        decoding would have met a grammar error, which the next round then raises.
        """
        return self._cursor.result().confirm(num_accepted) if self._cursor else num_accepted

    def is_active(self, reply_length: int, lookahead: int = 0) -> bool:
        """Returns whether the pick after a reply, or one of the next `lookahead`, may be masked."""
        if self._cursor is not None or self._banned is not None or reply_length < self._min_tokens:
            return True
        span = self._budget_span
        return bool(span) and span.start - lookahead <= reply_length < span.stop

    def masks(
        self, start: int, tail: Sequence[int], draft: Sequence[int] = (), seconds: float = math.inf
    ) -> Masks:
        """Returns the mask of the pick after the reply, and of that after each drafted token.

        It stops at the first token that is masked or would end the reply, or once `seconds` have
        passed, and raises GrammarError if even the first mask can't be had. The reply is the first
        `start` tokens of the last call's, and then `tail`.
        """
        deadline, length = time.monotonic() + seconds, start + len(tail)
        self._set_reply(start, tail)
        rows = [self._narrow(self._allowed_after(start, tail), length)]
        for index, token in enumerate(draft, length):
            if not rows[-1][token] or token in self._end_tokens or time.monotonic() > deadline:
                break
            try:
                if (allowed := self._allowed_after_draft(index, token, deadline)) is None:
                    break
                self._set_reply(index, [token])
                rows.append(self._narrow(allowed, index + 1))
            except GrammarError:  # if the reply does get there, a later round raises it
                break
        padded = np.pad(np.stack(rows), [(0, 0), (0, -self._vocab_size % 32)])
        return np.packbits(padded, axis=1, bitorder="little").view(np.uint32)

    def _allowed_after(self, start: int, tail: Sequence[int]) -> Allowed:
        if self._cursor is None:
            return np.ones(self._vocab_size, np.bool_), True
        return self._cursor.result().allowed_after(tail, start)

    def _allowed_after_draft(self, index: int, token: int, deadline: float) -> Allowed | None:
        if self._cursor is None or deadline == math.inf:  # a shorter draft may change the reply
            return self._allowed_after(index, [token])
        return self._cursor.result().allowed_after_draft(token, index, deadline)

    def _set_reply(self, start: int, tail: Sequence[int]) -> None:
        for follower in (self._banned, self._thinking):
            if follower:
                follower.set_reply(start, tail)

    def _narrow(self, by_grammar: Allowed, reply_length: int) -> NDArray[np.bool_]:
        """Applies all else to what the grammar allows. Only that outranks a thinking budget."""
        allowed, may_end = by_grammar
        if thinking := self._thinking:
            if (forced := thinking.forced_token) is not None and allowed[forced]:
                allowed[:forced] = allowed[forced + 1 :] = False
                return allowed
            if thinking.is_nearly_spent and self._cursor and self._grammars:
                allowed &= ~self._grammars.unfinished_tokens
        ends = self._end_tokens
        if self._banned:
            permitted = self._banned.permitted()
            allowed &= permitted
            ends = [token for token in ends if permitted[token]]
        allowed[self._end_tokens] = False
        # A grammar that is complete outranks min_tokens.
        if may_end and (reply_length >= self._min_tokens or not allowed.any()):
            allowed[ends] = True
        if not allowed.any():
            raise GrammarError("no token fits it")
        return allowed
