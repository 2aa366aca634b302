"""Tries each new grammar in a helper process, before any worker sees it.

A grammar can take llguidance hours to compile, and a thread can't be stopped.
"""

import asyncio
import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tokenizers import Tokenizer

from gateway.validation import grammar_helper
from seedspec.model.grammar import MATCHERS_PER_REPLY, GrammarError

CPU_SECONDS = 5  # not wall time, so that load makes no difference to what is refused
MEMORY_GIB = 2  # with the vocabulary, and half a GiB of stack
_QUICK_CPU_SECONDS = 0.2  # most grammars take a few milliseconds
TRIAL_CPU_SECONDS = 0.25  # for the estimate of its memory. Most take a tenth of that.
_HELPERS_PER_POOL = 2
_NUM_REMEMBERED = 256

Helper = subprocess.Popen[str]
Finding = str | int  # why a grammar can't be compiled, or else the bytes that a matcher takes


class _TooComplexError(Exception):
    """A grammar needs more time or memory than a pool gives it."""


@dataclass
class _Check:
    task: asyncio.Task[Finding]
    num_waiting: int = 0


class GrammarChecker:
    """Gives each grammar a short try, and those that need longer a second one among themselves,
    so that slow grammars can't hold every helper.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._quick = _HelperPool(tokenizer, _QUICK_CPU_SECONDS, interrupts=False)
        self._slow = _HelperPool(tokenizer, CPU_SECONDS, interrupts=True)
        self._running: dict[bytes, _Check] = {}  # by the grammar's hash
        self._findings: dict[bytes, Finding] = {}  # least recently used first

    async def check(self, grammar: str) -> int:
        """Tries a grammar in a helper process, and returns about how many bytes a reply with it
        takes in a worker. Raises GrammarError if it does not compile.
        """
        key = hashlib.sha256(grammar.encode(errors="surrogatepass")).digest()
        if key in self._findings:
            finding = self._findings.pop(key)
        else:
            finding = await self._join_check(key, grammar)
        self._findings[key] = finding
        if len(self._findings) > _NUM_REMEMBERED:
            del self._findings[next(iter(self._findings))]
        if isinstance(finding, str):
            raise GrammarError(finding)
        return MATCHERS_PER_REPLY * finding

    def close(self) -> None:
        self._quick.close()
        self._slow.close()

    async def _join_check(self, key: bytes, grammar: str) -> Finding:
        """Waits for the one check of a grammar, which ends when no request waits for it."""
        if key not in self._running:
            self._running[key] = _Check(asyncio.create_task(self._examine(grammar)))
        check = self._running[key]
        check.num_waiting += 1
        try:
            return await asyncio.shield(check.task)
        finally:
            check.num_waiting -= 1
            if not check.num_waiting:
                self._running.pop(key).task.cancel()

    async def _examine(self, grammar: str) -> Finding:
        for pool in (self._quick, self._slow):
            with contextlib.suppress(_TooComplexError):
                return await pool.examine(grammar)
        return f"it is too complex to compile in {CPU_SECONDS} seconds and {MEMORY_GIB} GiB"


class _HelperPool:
    """Helpers start when they are first needed, and end when their input does."""

    def __init__(self, tokenizer: Tokenizer, cpu_seconds: float, interrupts: bool) -> None:
        """`interrupts` says that a cancelled check is worth the second that a new helper takes."""
        self._tokenizer, self._cpu_seconds, self._interrupts = tokenizer, cpu_seconds, interrupts
        self._threads = ThreadPoolExecutor(_HELPERS_PER_POOL, thread_name_prefix="grammar-check")
        self._lock = threading.Lock()  # a helper moves from busy to idle, or is killed, under it
        self._busy: dict[threading.Event, Helper] = {}  # by the event that cancels its check
        self._idle: list[Helper] = []
        self._is_closed = False

    async def examine(self, grammar: str) -> Finding:
        """Returns what a helper finds of a grammar. Raises _TooComplexError."""
        cancelled = threading.Event()
        try:
            answer = await asyncio.wrap_future(self._threads.submit(self._ask, grammar, cancelled))
        except asyncio.CancelledError:
            with self._lock:
                cancelled.set()
                if self._interrupts and cancelled in self._busy:
                    _kill(self._busy.pop(cancelled))
            raise
        if answer is None:
            raise GrammarError("two processes have ended while compiling it")
        if answer == grammar_helper.TOO_COMPLEX:
            raise _TooComplexError
        finding: Finding = json.loads(answer)
        return finding

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._is_closed = True
            while self._busy:
                _kill(self._busy.popitem()[1])
            while self._idle:
                _discard(self._idle.pop())

    def _ask(self, grammar: str, cancelled: threading.Event) -> str | None:
        """Returns a helper's answer, or None. It tries twice, since one may have been killed."""
        for _ in range(2):
            with self._lock:
                if cancelled.is_set() or self._is_closed:
                    break
                idle = self._take_idle()
                helper = self._busy[cancelled] = idle or self._start_helper()
            assert helper.stdin
            assert helper.stdout
            lines = [grammar] if idle else [self._tokenizer.to_str(), grammar]
            with contextlib.suppress(BrokenPipeError):
                print(*map(json.dumps, lines), sep="\n", file=helper.stdin, flush=True)
            answer = helper.stdout.readline().strip()
            with self._lock:
                if self._busy.pop(cancelled, None) and answer:
                    self._idle.append(helper)
                    return answer
            _discard(helper)
        return None

    def _take_idle(self) -> Helper | None:
        while self._idle:
            if (helper := self._idle.pop()).poll() is None:
                return helper
            _discard(helper)
        return None

    def _start_helper(self) -> Helper:
        limits = map(str, (self._cpu_seconds, MEMORY_GIB, TRIAL_CPU_SECONDS))
        return subprocess.Popen(
            [sys.executable, "-P", "-m", grammar_helper.__name__, *limits],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # it forks, and its memory is limited
            start_new_session=True,  # Ctrl-C is the gateway's to handle
        )


def _kill(helper: Helper) -> None:
    """Kills a helper, and the child in which it compiles."""
    if helper.returncode is None:  # otherwise its id may be another process's by now
        with contextlib.suppress(ProcessLookupError):
            os.killpg(helper.pid, signal.SIGKILL)


def _discard(helper: Helper) -> None:
    _kill(helper)
    with contextlib.suppress(BrokenPipeError), helper:  # closes its pipes
        pass
    helper.wait()
