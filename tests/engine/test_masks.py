"""A mask depends on the reply before it, and not on the drafts that were tried on the way."""

import math
import random
import threading
from collections import Counter

import numpy as np
import pytest
from llguidance import LLMatcher, LLParserLimits

from gateway.validation.grammars import answer_format
from seedspec.model import grammar as grammars
from seedspec.model.grammar import GrammarCompiler, GrammarError
from seedspec.model.token_bytes import TokenBytes
from seedspec.workers.sampling import Constraints
from seedspec_engine.masking import Masker
from tests.support import tokenizers
from tests.support.grammars import FEW_WORDS, SENTENCES
from tests.support.services import wait_until

# As in real vocabularies, some tokens end one lexeme and start the next.
SPANNING = ["1,", "],", '",', '":', '"]', "[]", "},", '{"', '["', '"}', "]}"]
TOKENIZER = tokenizers.byte_level(SPANNING)
LIKELY = [TOKENIZER.token_to_id(piece) for piece in [*SPANNING, *'[]{}",:1a']]
STRINGS = {"type": "array", "items": {"type": "string"}}


@pytest.mark.parametrize(
    "parameters",
    [
        {"json_object": True},
        {"json_schema": {"properties": {"a": STRINGS, "1": {"items": STRINGS}}, "type": "object"}},
        {"regex": r'(\[a*\],|"1*")+'},
    ],
)
def test_rolling_back_leaves_no_trace(parameters):
    compiler = GrammarCompiler(TokenBytes(TOKENIZER), TOKENIZER.get_vocab_size())
    grammar, rng = f"start: {answer_format(parameters).source}", random.Random(0)

    def extend(reply, allowed):
        choices = [token for token in LIKELY if allowed[token]]
        return [*reply, rng.choice(choices)] if choices else reply

    drafting = compiler.compile(grammar).result()
    for _ in range(300):
        plain, reply = compiler.new_matcher(grammar), []
        for _ in range(16):
            draft = reply
            for _ in range(rng.randint(1, 4)):
                draft = extend(draft, drafting.allowed_after(draft)[0])
            drafting.allowed_after(draft)
            reply = extend(reply, plain.allowed()[0])
            plain.advance(reply, len(reply))
            np.testing.assert_equal(drafting.allowed_after(reply), plain.allowed())


SIZE = tokenizers.VOCAB_SIZE
WORDY = [token for word in ["a", "b", " ", " the", "and"] for token in tokenizers.ids(word)]


@pytest.fixture
def compiler():
    return GrammarCompiler(TokenBytes(tokenizers.TOKENIZER), SIZE)


def new_masker(compiler, grammar):
    masker = Masker(Constraints(grammar=grammar), SIZE, compiler)
    wait_until(lambda: masker.ready)
    return masker


def commit(masker, start, tail):
    while not masker.commit(start, tail):
        wait_until(lambda: masker.ready)


def unpacked(masks):
    return np.unpackbits(masks.view(np.uint8), axis=-1, bitorder="little")[..., :SIZE].tolist()


def plain_decoding(compiler, grammar, rng, length):
    """Returns a reply, and the mask before each of its tokens, from llguidance alone. The reply is
    shorter than `length` if the mask after it is an error.
    """
    source = grammars._OPTIONS + grammar
    matcher = LLMatcher(compiler._tokenizer, source, log_level=0, limits=grammars._LIMITS)
    reply, masks = [], []
    while len(reply) < length:
        mask = unpacked(np.frombuffer(matcher.compute_bitmask(), np.uint8))
        if matcher.is_error():
            break
        masks.append(mask)
        reply.append(rng.choice([token for token in WORDY if mask[token]]))
        matcher.consume_token(reply[-1])
    return reply, masks


def eventful_decoding(compiler, grammar, reply, rng, length):
    """Returns the masks of a reply's picks, through drafts, retried rounds and failovers."""
    masks, masker = [], None
    while (done := len(masks)) < length:
        if masker is None or rng.random() < 0.1:
            masker, held = new_masker(compiler, grammar), 0
            while (end := held + rng.randint(1, 30)) < done:
                commit(masker, held, reply[held:end])
                held = end
        commit(masker, held, reply[held:done])
        draft = reply[done : done + rng.randint(0, 6)] + rng.choices(WORDY, k=rng.randint(0, 4))
        try:
            rows = unpacked(masker.masks(held, reply[held:done], draft, rng.choice([9, math.inf])))
        except GrammarError:
            break
        accepted = 0
        while accepted < len(rows) - 1 and draft[accepted] in reply[done + accepted :][:1]:
            accepted += 1
        accepted = masker.confirm(accepted)
        if rng.random() < 0.9:  # or else the verdict is lost
            masks += rows[: accepted + 1]
            held = done + accepted
    return masks[:length]


@pytest.mark.parametrize(
    ("regex", "limits"),
    [
        ("[ a-z]*a[ a-z]{9}", {"max_lexer_states": 100}),
        ("[ a-z]*a[ a-z]{20}", {"step_lexer_fuel": 400}),
        ("([a-z]+ ?){1,60}", {"max_lexer_states": 150}),
        ("([a-z]+ ?){1,60}", {"step_lexer_fuel": 2000}),
    ],
)
def test_masks_and_errors_are_those_of_plain_decoding(compiler, monkeypatch, regex, limits):
    """The limits are low, so that some replies meet them."""
    monkeypatch.setattr(grammars, "_LIMITS", LLParserLimits(verbose_errors=False, **limits))
    grammar, failed = f"start: /{regex}/", Counter()
    for seed in range(20):
        rng = random.Random(seed)
        length = rng.randint(5, 40)
        reply, masks = plain_decoding(compiler, grammar, rng, length)
        assert eventful_decoding(compiler, grammar, reply, rng, length) == masks, seed
        failed[len(reply) < length] += 1
    assert min(failed[True], failed[False]) >= 3, failed


def test_catching_up_is_left_to_another_thread(compiler, monkeypatch):
    grammar = f"start: {answer_format({'json_schema': FEW_WORDS}).source}"
    reply, threads, advance = tokenizers.ids(SENTENCES)[:24], Counter(), grammars.Matcher.advance

    def counting(matcher, *arguments):
        before = len(matcher.tokens)
        advance(matcher, *arguments)
        threads[threading.current_thread()] += len(matcher.tokens) - before

    monkeypatch.setattr(grammars.Matcher, "advance", counting)
    masker = new_masker(compiler, grammar)
    commit(masker, 0, reply)
    (mask,) = unpacked(masker.masks(0, reply))
    assert mask[tokenizers.ids(SENTENCES)[24]]
    assert threads[threading.current_thread()] <= 16 < threads.total()


def test_one_grammars_replies_hold_up_no_other_and_leave_with_their_sequences(compiler):
    compiled, finish, compile_now = [], threading.Event(), compiler.new_matcher

    def slowly(grammar):
        compiled.append(grammar)
        assert grammar != slow or finish.wait(60)
        return compile_now(grammar)

    slow, compiler.new_matcher = 'start: "slow"', slowly
    crowd = [Masker(Constraints(grammar=slow), SIZE, compiler) for _ in range(50)]
    new_masker(compiler, 'start: "quick"')
    wait_until(lambda: slow in compiled)
    crowd.clear()
    finish.set()
    new_masker(compiler, slow)
    assert compiled.count(slow) == 2 * 2  # two matchers, for the first reply and for the last
