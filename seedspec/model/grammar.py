"""Grammars, compiled by llguidance. The gateway checks them, and the workers mask by them."""

import importlib.metadata
import math
import re
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from functools import cached_property
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from seedspec.model.matcher import Allowed, Matcher
from seedspec.model.matcher import GrammarError as GrammarError
from seedspec.model.token_bytes import TokenBytes
from seedspec.transport.threads import FairExecutor

LLGUIDANCE_VERSION = importlib.metadata.version("llguidance")
MAX_GRAMMAR_BYTES = 256 << 10
MATCHERS_PER_REPLY = 2  # see GrammarCursor

# Otherwise llguidance works out all the text that is forced, which can take minutes, and allows
# only one way of tokenising it. So a token is allowed exactly when its bytes continue the grammar.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
# Twice llguidance's own fuel for a mask. A matcher that shares no work with others needs more.
_LIMITS = LLParserLimits(step_lexer_fuel=400_000, verbose_errors=False)
_MAX_INLINE_TOKENS = 16  # a cursor that is further behind catches up on the compiler's threads
_TURN_SECONDS = 0.25  # of catching up, after which other grammars have their turn
_UNFINISHED = re.compile(rb"([\xc0-\xff]|[\xe0-\xff][\x80-\xbf]|[\xf0-\xff][\x80-\xbf]{2})\Z")

T = TypeVar("T")


class _Vocabulary:
    """What llguidance reads of a tokenizer. Its EOS is one id past the real ones, so that one
    compiled grammar serves whichever tokens end a reply.
    """

    def __init__(self, token_bytes: TokenBytes, size: int) -> None:
        self.bos_token_id, self.eos_token_id = None, size
        self.tokens = [*(token_bytes[token] for token in range(size)), b"<end>"]
        self.special_token_ids = [*filter(token_bytes.is_special, range(size)), size]

    def __call__(self, text: bytes) -> list[int]:
        return []  # only forced text is ever tokenised


class GrammarCompiler:
    """Compiles on threads of its own, which llguidance runs without the GIL.

    Nothing is cached. The copies of a matcher, `deep_copy`'s too, share one lexer, and with it the
    lexer's limits and its errors.
    """

    def __init__(self, token_bytes: TokenBytes, vocab_size: int) -> None:
        self.token_bytes, self._vocab_size = token_bytes, vocab_size
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Vocabulary(token_bytes, vocab_size)))
        self._threads = FairExecutor(4, "grammar")

    @cached_property
    def unfinished_tokens(self) -> NDArray[np.bool_]:
        """Which tokens begin a character that they do not finish."""
        ends = (self.token_bytes[token][-3:] for token in range(self._vocab_size))
        return np.fromiter(map(bool, map(_UNFINISHED.search, ends)), np.bool_)

    def compile(self, grammar: str) -> "Future[GrammarCursor]":
        """Starts to compile a grammar. The future raises GrammarError if that fails."""
        return self.submit(grammar, lambda: GrammarCursor(self, grammar))

    def submit(self, key: Hashable, work: Callable[[], T]) -> "Future[T]":
        """Starts slow work, which takes turns with that under other keys."""
        return self._threads.submit(key, work)

    def new_matcher(self, grammar: str) -> Matcher:
        """Compiles a grammar on this thread, which needs a deep stack. Raises GrammarError."""
        if (size := len(grammar.encode())) > MAX_GRAMMAR_BYTES:
            raise GrammarError(f"its grammar has {size} bytes, and may have {MAX_GRAMMAR_BYTES}")
        compiled = LLMatcher(self._tokenizer, _OPTIONS + grammar, log_level=0, limits=_LIMITS)
        matcher = Matcher(compiled, self._vocab_size)
        matcher.allowed()  # finds a grammar that nothing fits
        return matcher


class GrammarCursor:
    """One reply's place in a grammar.

    Whether a mask fits in llguidance's limits depends on all that its matcher has done before. So
    the reference matcher decides: it is new for each reply, and sees only committed tokens. Drafts
    go to a second matcher, which rolls back. Where both have a mask, it is the same one.
    """

    def __init__(self, compiler: GrammarCompiler, grammar: str) -> None:
        self._compiler, self._grammar = compiler, grammar
        self._reference = compiler.new_matcher(grammar)
        self._drafting = compiler.new_matcher(grammar)
        self._spare: Future[Matcher] | None = None  # to replace a drafting matcher that has failed
        self._catching_up: Future[None] | None = None  # until it is done, it owns all of the above
        self._reply: list[int] = []
        self._num_committed = 0

    @property
    def is_busy(self) -> bool:
        """Whether it is catching up on another thread. Nothing else may be called until it ends."""
        return self._catching_up is not None and not self._catching_up.done()

    def commit(self, tail: Sequence[int], start: int = 0) -> bool:
        """Takes the reply's committed tokens, and returns whether it has caught up with them. If
        not, call it again once it is no longer busy.

        The reply is the first `start` tokens of the last call's, and then `tail`.
        """
        self._set_reply(tail, start)
        end = self._num_committed = len(self._reply)
        reference = self._reference
        if reference.has_failed and reference.num_shared == len(reference.tokens):
            return True
        if self._has_strayed(end) or end - reference.num_shared > _MAX_INLINE_TOKENS:
            self._catching_up = self._compiler.submit((self._grammar, "catch up"), self._catch_up)
            return False
        self._advance_reference(end)
        return True

    def confirm(self, num_accepted: int) -> int:
        """Commits the first of the last draft's tokens, and returns how many of them have a mask
        after them. The drafting matcher may have had one where the reference has none.
        """
        end = self._num_committed + num_accepted
        self._advance_reference(end)
        if self._reference.has_failed:
            end = min(end, len(self._reference.tokens) - 1)
        return end - self._num_committed

    def allowed_after(self, tail: Sequence[int], start: int = 0) -> Allowed:
        """Returns what may follow a reply, which is given as to `commit` but may end in drafts.

        Raises GrammarError only if the reference would, were it all committed.
        """
        self._set_reply(tail, start)
        end, reference = len(self._reply), self._reference
        if reference.num_shared == len(reference.tokens) and (
            reference.num_shared == end or reference.has_failed
        ):
            return reference.allowed()
        self._advance_drafting()
        if self._drafting.has_failed and self._drafting.has_rolled_back:
            self._drafting = self._compiler.new_matcher(self._grammar)
            self._advance_drafting()
        return self._drafting.allowed()

    def allowed_after_draft(self, token: int, index: int, deadline: float) -> Allowed | None:
        """Returns what may follow a token that is drafted at `index`, or None if that is not known
        by the deadline. It never waits for a compilation.
        """
        self._set_reply([token], index)
        if self._drafting.has_failed:
            self._spare = self._spare or self._compiler.submit(
                self._grammar, lambda: self._compiler.new_matcher(self._grammar)
            )
            if not self._spare.done():
                return None
            self._drafting, self._spare = self._spare.result(), None
        self._advance_drafting(deadline)
        if self._drafting.has_failed or len(self._drafting.tokens) <= index:
            return None
        return self._drafting.allowed()

    def _set_reply(self, tail: Sequence[int], start: int) -> None:
        self._reply[start:] = tail
        for matcher in (self._reference, self._drafting):
            matcher.compare(self._reply, start)

    def _has_strayed(self, end: int) -> bool:
        """Returns whether the reference has a token that the reply's first `end` contradict.
        After a retried round it is merely ahead.
        """
        return self._reference.num_shared < min(end, len(self._reference.tokens))

    def _advance_reference(self, end: int, deadline: float = math.inf) -> None:
        if self._has_strayed(end):
            self._reference = self._compiler.new_matcher(self._grammar)
        self._reference.advance(self._reply, end, deadline)

    def _advance_drafting(self, deadline: float = math.inf) -> None:
        self._drafting.roll_back()
        self._drafting.advance(self._reply, len(self._reply), deadline)

    def _catch_up(self) -> None:
        self._advance_drafting(time.monotonic() + _TURN_SECONDS / 2)
        self._advance_reference(len(self._reply), time.monotonic() + _TURN_SECONDS / 2)
