"""The gateway's check of new grammars, with its real helper processes."""

import asyncio
import contextlib
from pathlib import Path
from unittest import mock

import pytest

from gateway.rounds.grammar_budget import CHEAP_BYTES
from gateway.validation import grammar_check
from gateway.validation.grammar_check import GrammarChecker
from gateway.validation.grammar_trial import estimate_bytes
from gateway.validation.json_schemas import ANY_OBJECT, json_rule
from seedspec.model.grammar import GrammarCompiler, GrammarError
from seedspec.model.token_bytes import TokenBytes
from tests.support.grammars import DEAR_REGEX, FEW_WORDS
from tests.support.services import run
from tests.support.tokenizers import TOKENIZER


def hopeless(number=0):
    return f"start: /{'a?' * (100_000 + number)}/"


@pytest.fixture(scope="module")
def checker():
    with contextlib.closing(GrammarChecker(TOKENIZER)) as started:
        yield started


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def test_slow_grammars_starve_no_other_and_end_when_their_clients_leave(checker):
    async def main():
        slow = [asyncio.create_task(checker.check(hopeless(number))) for number in range(5)]
        await asyncio.sleep(0)
        await checker.check('start: "quick"')
        await until(lambda: len(checker._slow._busy) == 2)
        assert not any(task.done() for task in slow)
        helpers = list(checker._slow._busy.values())
        for task in slow:
            task.cancel()
        await until(lambda: all(helper.returncode is not None for helper in helpers))
        await until(lambda: not (checker._running or checker._slow._busy))

    run(main())


@pytest.mark.parametrize(("grammar", "problem"), [('start: "new"', None), ("start: /(/", "group")])
def test_a_grammar_that_many_send_is_checked_once(checker, monkeypatch, grammar, problem):
    asked, ask = [], checker._quick._ask
    monkeypatch.setattr(checker._quick, "_ask", lambda *it: asked.append(it) or ask(*it))

    async def main():
        leaver, *rest = (asyncio.create_task(checker.check(grammar)) for _ in range(20))
        await asyncio.sleep(0)
        leaver.cancel()
        outcomes = await asyncio.gather(*rest, return_exceptions=True)
        return outcomes + await asyncio.gather(checker.check(grammar), return_exceptions=True)

    assert all(problem in str(each) if problem else each >= 0 for each in run(main()))
    assert len(asked) == 1


def test_what_a_reply_will_take_is_found_wherever_the_dear_part_lies(monkeypatch):
    monkeypatch.setattr(grammar_check, "TRIAL_CPU_SECONDS", 3600)  # so no machine is too slow
    words = FEW_WORDS["items"]
    late = {"type": "object", "properties": {"first": {"type": "string"}, "then": words}}
    endless = r'start: /(.|\n)*/ "</think>" rest' + "\nrest: "
    with contextlib.closing(GrammarChecker(TOKENIZER)) as checker:
        for dear in (
            json_rule({**late, "required": ["first", "then"]}),
            f"/{DEAR_REGEX}/ /{DEAR_REGEX}!/",
        ):
            assert run(checker.check(endless + dear)) > CHEAP_BYTES
        assert run(checker.check(endless + json_rule(ANY_OBJECT))) < CHEAP_BYTES / 4


def test_a_grammar_that_needs_too_much_memory_is_refused(monkeypatch):
    monkeypatch.setattr(grammar_check, "MEMORY_GIB", 0.75)
    monkeypatch.setattr(grammar_check, "CPU_SECONDS", 3600)
    with contextlib.closing(GrammarChecker(TOKENIZER)) as checker:
        with pytest.raises(GrammarError, match=r"too complex to compile .* 0\.75 GiB"):
            run(asyncio.wait_for(checker.check(hopeless()), 30))
        run(checker.check('start: "after"'))


def test_a_system_without_proc_takes_every_grammar_as_cheap():
    compiler = GrammarCompiler(TokenBytes(TOKENIZER), TOKENIZER.get_vocab_size())
    with mock.patch.object(Path, "read_text", side_effect=FileNotFoundError):
        assert set(estimate_bytes(compiler, 'start: "a"')) == {0}
