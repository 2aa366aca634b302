"""The process that compiles grammars for `grammar_check.py`.

It forks for each one. So every grammar meets the same state and limits, its memory is given back,
and one that is stopped costs no new helper.
"""

import json
import mmap
import os
import resource
import signal
import sys
from functools import partial

from tokenizers import Tokenizer

from gateway.validation.grammar_trial import estimate_bytes
from seedspec.model.grammar import GrammarCompiler
from seedspec.model.token_bytes import TokenBytes

TOO_COMPLEX = "too complex"

_NOT_COMPILED = -1


def main(cpu_seconds: float, memory_gib: float, trial_seconds: float) -> None:
    """Reads a tokenizer, and answers each grammar after it with a line: its problem or the bytes
    that a matcher takes, as JSON, or `TOO_COMPLEX`.
    """
    tokenizer = Tokenizer.from_str(json.loads(sys.stdin.readline()))
    compiler = GrammarCompiler(TokenBytes(tokenizer), max(tokenizer.get_vocab().values()) + 1)
    estimate = memoryview(mmap.mmap(-1, 8)).cast("q")  # shared, so it outlives an ended child
    for line in sys.stdin:
        estimate[0] = _NOT_COMPILED
        if not (child := os.fork()):
            _limit(cpu_seconds, int(memory_gib * 2**30))
            grammar = json.loads(line)
            trial = partial(_try, compiler, grammar, estimate, trial_seconds)
            problem = compiler.submit(grammar, trial).exception()
            signal.setitimer(signal.ITIMER_PROF, 0)
            if estimate[0] == _NOT_COMPILED:
                print(json.dumps(str(problem)), flush=True)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if estimate[0] != _NOT_COMPILED:
            print(estimate[0], flush=True)
        elif status in (-signal.SIGPROF, -signal.SIGABRT):  # Rust aborts when an allocation fails
            print(TOO_COMPLEX, flush=True)
        elif status:
            sys.exit(1)


def _try(compiler: GrammarCompiler, grammar: str, estimate: memoryview, seconds: float) -> None:
    """Compiles a grammar, and then improves the estimate for so many seconds of CPU time."""
    for num_bytes in estimate_bytes(compiler, grammar):
        if estimate[0] == _NOT_COMPILED:
            signal.setitimer(signal.ITIMER_PROF, seconds)
        estimate[0] = max(num_bytes, 0)


def _limit(cpu_seconds: float, memory_bytes: int) -> None:
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends the process
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    inherited, _ = resource.getrlimit(resource.RLIMIT_DATA)
    if inherited == resource.RLIM_INFINITY or inherited > memory_bytes:
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
