"""Grammars, compiled by llguidance. The gateway checks them, and the workers mask by them."""

import functools
import importlib.metadata
import operator
import re
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import takewhile

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from seedspec.errors import SeedspecError, one_line
from seedspec.model.token_bytes import TokenBytes
from seedspec.transport.threads import DeepStackExecutor

LLGUIDANCE_VERSION = importlib.metadata.version("llguidance")
MAX_GRAMMAR_BYTES = 256 << 10

# Otherwise llguidance works out all the text that is forced, which can take minutes, and allows
# only one way of tokenising it. So a token is allowed exactly when its bytes continue the grammar.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


class GrammarError(SeedspecError):
    """A grammar is invalid, allows no token, or has outgrown llguidance's limits."""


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
    """Compiles on threads of its own, which llguidance runs without the GIL."""

    def __init__(self, token_bytes: TokenBytes, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Vocabulary(token_bytes, vocab_size)))
        self._threads = DeepStackExecutor(2, "grammar")
        self._cached = functools.lru_cache(64)(functools.partial(_compile, self._tokenizer))

    def compile(self, grammar: str) -> "Future[GrammarCursor]":
        """Starts to compile a grammar. The future raises GrammarError if that fails."""
        return self._threads.submit(lambda: GrammarCursor(self._cached(grammar), self._vocab_size))


def _compile(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    if (size := len(grammar.encode())) > MAX_GRAMMAR_BYTES:
        raise GrammarError(f"its grammar has {size} bytes, and may have {MAX_GRAMMAR_BYTES}")
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, _OPTIONS + grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # the first is the dearest, and finds a grammar that nothing fits
    if matcher.is_error():
        raise _error_of(matcher)
    return matcher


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


class GrammarCursor:
    """One reply's place in a grammar. It moves back when a draft is rejected."""

    def __init__(self, start: LLMatcher, vocab_size: int) -> None:
        self._start = start  # shared, and never moved
        self._vocab_size = vocab_size
        self._matcher = start.deep_copy()
        self._reply: list[int] = []
        self._num_consumed = 0

    def allowed_after(self, tail: Sequence[int], start: int = 0) -> tuple[NDArray[np.bool_], bool]:
        """Returns which tokens may follow, by id, and whether the reply may end. Raises
        GrammarError.

        The reply is the first `start` tokens of the last call's, and then `tail`.
        """
        shared = start + sum(takewhile(bool, map(operator.eq, self._reply[start:], tail)))
        self._reply[start:] = tail
        try:
            return self._allowed(min(shared, self._num_consumed))
        except GrammarError:
            # Rejected drafts count against a matcher's limits, and they must not fail a reply.
            return self._allowed(0)

    def _allowed(self, shared: int) -> tuple[NDArray[np.bool_], bool]:
        """Does the work of `allowed_after`, where the matcher's first `shared` tokens are still the
        reply's.
        """
        if shared < self._num_consumed:
            self._matcher.rollback(self._num_consumed - shared)
            # llguidance keeps its last mask by parser row number, even through a rollback, and
            # would give it out for another row of that number. This one is of a row that stays.
            self._matcher.compute_bitmask()
        self._matcher.consume_tokens(self._reply[shared:])
        self._num_consumed = len(self._reply)
        packed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():  # it would stay so
            error = _error_of(self._matcher)
            self._matcher, self._num_consumed = self._start.deep_copy(), 0
            raise error
        bits = np.unpackbits(packed, bitorder="little").view(np.bool_)
        return bits[: self._vocab_size], bool(bits[self._vocab_size])
