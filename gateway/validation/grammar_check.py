"""Tries each new grammar in a helper process, before any worker sees it.

A grammar can take llguidance hours to compile, and a thread can't be stopped.
"""

import asyncio
import contextlib
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tokenizers import Tokenizer

from seedspec.model.grammar import GrammarCompiler, GrammarError
from seedspec.model.token_bytes import TokenBytes

CPU_SECONDS = 5  # not wall time, so that load makes no difference to what is refused
_MAX_HELPERS = 4
_NUM_REMEMBERED = 256


class GrammarChecker:
    """Helpers start when they are first needed, and end when their input does."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._threads = ThreadPoolExecutor(_MAX_HELPERS, thread_name_prefix="grammar-check")
        self._helpers: set[subprocess.Popen[str]] = set()
        self._idle: list[subprocess.Popen[str]] = []
        self._passed: dict[str, None] = {}  # oldest first

    async def check(self, grammar: str) -> None:
        """Compiles a grammar in the helper process, and raises GrammarError if that fails."""
        if grammar in self._passed:
            return
        await asyncio.wrap_future(self._threads.submit(self._ask_a_helper, grammar))
        self._passed[grammar] = None
        if len(self._passed) > _NUM_REMEMBERED:
            del self._passed[next(iter(self._passed))]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for helper in list(self._helpers):
            helper.kill()
        while self._idle:
            self._discard(self._idle.pop())

    def _ask_a_helper(self, grammar: str, may_retry: bool = True) -> None:
        if helper := self._take_idle():
            lines = [grammar]
        else:
            helper, lines = self._start_helper(), [self._tokenizer.to_str(), grammar]
        assert helper.stdin
        assert helper.stdout
        with contextlib.suppress(BrokenPipeError):
            print(*map(json.dumps, lines), sep="\n", file=helper.stdin, flush=True)
        if not (answer := helper.stdout.readline()):
            if self._discard(helper) == -signal.SIGPROF:
                raise GrammarError(f"it is too complex to compile in {CPU_SECONDS} seconds")
            if not may_retry:
                raise GrammarError("two processes have ended while compiling it")
            return self._ask_a_helper(grammar, may_retry=False)  # it may have been killed
        self._idle.append(helper)
        if problem := json.loads(answer):
            raise GrammarError(problem)
        return None

    def _take_idle(self) -> subprocess.Popen[str] | None:
        with contextlib.suppress(IndexError):
            while (helper := self._idle.pop()).poll() is not None:
                self._discard(helper)
            return helper
        return None

    def _start_helper(self) -> subprocess.Popen[str]:
        helper = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C is the gateway's to handle
        )
        self._helpers.add(helper)
        return helper

    def _discard(self, helper: subprocess.Popen[str]) -> int:
        self._helpers.discard(helper)
        with contextlib.suppress(BrokenPipeError), helper:  # closes its pipes
            pass
        return helper.wait()


def _help() -> None:
    """Reads a tokenizer, and answers each grammar after it with its problem, or with null."""
    tokenizer = Tokenizer.from_str(json.loads(sys.stdin.readline()))
    compiler = GrammarCompiler(TokenBytes(tokenizer), max(tokenizer.get_vocab().values()) + 1)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # its signal ends the process
        problem = compiler.compile(json.loads(line)).exception()
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(problem and str(problem)), flush=True)


if __name__ == "__main__":
    _help()
