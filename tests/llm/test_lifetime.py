"""However its caller ends, an `LLM` leaves no process and no file. Callers are real processes."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import psutil
import pytest

from seedspec import LLM, child_server
from tests.support.services import wait_until

PRELUDE = """
import asyncio, gc, io, json, multiprocessing, os, signal, sys, time
from seedspec import LLM, SeedspecError

signal.signal(signal.SIGINT, signal.default_int_handler)
commands, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")

def start(**flags):
    return LLM(sys.argv[1], threads=1, kv_cache_tokens=1024, **flags)

def say(value):
    print(json.dumps(value), file=answers, flush=True)

def tokens(llm):
    return llm.generate(["Hello"], seed=1, max_tokens=4)[0].token_ids
"""


class Caller(subprocess.Popen):
    def hear(self):
        return json.loads(self.stdout.readline())

    def services(self):
        """The processes that it says its LLM has."""
        return [psutil.Process(pid) for pid in self.hear().values()]

    def go_on(self):
        print(file=self.stdin, flush=True)


@pytest.fixture
def calling(target, tmp_path):
    @contextmanager
    def run(script):
        with Caller(
            [sys.executable, "-c", PRELUDE + textwrap.dedent(script), target],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "TMPDIR": str(tmp_path)},
            start_new_session=True,
        ) as caller:
            try:
                yield caller
            finally:
                caller.kill()
        assert not list(tmp_path.glob("seedspec-*"))

    return run


def have_ended(processes):
    """An orphan stays a zombie until init reaps it."""

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


def test_it_lasts_through_a_notebooks_life_and_ends_with_its_kill(calling, plain):
    script = """
    def in_fork(llm):
        try:
            tokens(llm)
        except SeedspecError as error:
            say(str(error))
        llm.close()

    def linger():
        say(os.getpid())
        time.sleep(300)

    async def cells():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        llm = start(verbose=True)
        try:
            say(llm.pids)
            commands.readline()
        except KeyboardInterrupt:
            say(tokens(llm))
        forking = multiprocessing.get_context("fork")
        (worker := forking.Process(target=in_fork, args=[llm])).start()
        worker.join()
        say([tokens(llm), "ready on" in sys.stderr.getvalue(), "torch" in sys.modules])
        forking.Process(target=linger).start()
        commands.readline()

    loop = asyncio.new_event_loop()
    sys.stdout, sys.stderr = io.StringIO(), io.StringIO()
    os.closerange(0, 3)
    loop.run_until_complete(cells())
    """
    expected = list(plain.generate("Hello", seed=1, max_tokens=4).token_ids)
    with calling(script) as caller:
        services = caller.services()
        os.killpg(caller.pid, signal.SIGINT)  # as Jupyter interrupts a kernel
        assert caller.hear() == expected
        assert "forked" in caller.hear()
        assert caller.hear() == [expected, True, False]
        fork = psutil.Process(caller.hear())
        try:
            caller.kill()
            wait_until(lambda: have_ended(services))
            assert not have_ended([fork])
        finally:
            fork.kill()


@pytest.mark.large
@pytest.mark.parametrize(
    "ending",
    [
        "del llm",
        "llm.itself = llm; del llm; gc.collect()",
        "try:\n    with llm: 1 / 0\nexcept ZeroDivisionError: pass",
    ],
)
def test_it_ends_while_its_caller_lives(calling, ending):
    script = f"llm = start()\nsay(llm.pids)\ncommands.readline()\n{ending}\nsay(0)\ntime.sleep(300)"
    with calling(script) as caller:
        services = caller.services()
        caller.go_on()
        caller.hear()
        assert have_ended(services)
        assert caller.poll() is None


@pytest.mark.large
def test_close_ends_a_server_that_hangs(target, tmp_path, monkeypatch):
    monkeypatch.setattr(child_server, "_STOP_SECONDS", 2.0)
    with LLM(target, threads=1, kv_cache_tokens=1024, policies=tmp_path / "kept.json") as llm:
        services = [psutil.Process(pid) for pid in llm.pids.values()]
        os.kill(llm.pids["serve"], signal.SIGSTOP)
    wait_until(lambda: have_ended(services))


@pytest.mark.large
def test_a_fork_that_exits_leaves_it_and_an_exit_ends_it(calling):
    script = """
    llm = start()
    before = tokens(llm)
    if not (fork := os.fork()):
        sys.exit()
    os.waitpid(fork, 0)
    assert tokens(llm) == before
    say(llm.pids)
    commands.readline()
    """
    with calling(script) as caller:
        services = caller.services()
        caller.go_on()
        assert caller.wait() == 0
        assert have_ended(services)


@pytest.mark.large
def test_it_ends_when_its_caller_is_replaced(calling):
    script = "llm = start(); say(llm.pids); commands.readline(); os.execlp('sleep', 'sleep', '300')"
    with calling(script) as caller:
        services = caller.services()
        caller.go_on()
        wait_until(lambda: have_ended(services))
        assert caller.poll() is None


@pytest.mark.parametrize("started", [pytest.param(1, marks=pytest.mark.large), 2])
def test_ctrl_c_during_its_start_ends_what_has_started(calling, started):
    script = """
    try:
        start()
    except KeyboardInterrupt:
        say("interrupted")
        commands.readline()
    """
    with calling(script) as caller:
        process = psutil.Process(caller.pid)
        wait_until(lambda: len(process.children(recursive=True)) >= started)
        children = process.children(recursive=True)
        os.killpg(caller.pid, signal.SIGINT)
        assert caller.hear() == "interrupted"
        wait_until(lambda: have_ended(children))
