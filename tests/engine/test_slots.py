"""Slots and rollouts: they give the bits of plain steps, and a round reads nothing that is old."""

import random
from dataclasses import replace

import pytest

from draft_service.model_drafter import ModelDrafter
from seedspec.model.grammar import GrammarCursor
from seedspec.workers.messages import Leaf, ProposeEntry, SequenceSetup, SequenceUpdate, VerifyEntry
from seedspec.workers.sampling import Constraints, Sampling
from seedspec.workers.token_log import TokenLog
from seedspec_engine.backends.cpu import _native
from seedspec_engine.backends.interface import Backend, LeafRow, PickContext, Rollout, Segment, Slot
from tests.support.services import engine
from tests.support.tokenizers import letters
from verify_service.verifier import Verifier

PENALISED = Sampling(
    seed=3,
    logprobs=3,
    sampled_logprobs=True,
    frequency_penalty=0.7,
    presence_penalty=0.4,
    repetition_penalty=1.3,
)


def test_a_slot_that_is_rolled_back_anywhere_gives_the_reference_backends_penalties(target):
    native, reference = (engine(target, backend=name).backend for name in ("native", "reference"))
    rng, slot, tokens, table = random.Random(0), Slot(), [], list(range(16))
    sampling = replace(PENALISED, temperature=0, frequency_penalty=-2)  # counts decide the pick
    for _ in range(24):
        del tokens[rng.choice([len(tokens), len(tokens), rng.randint(0, len(tokens))]) :]
        slot.num_unchanged = len(tokens)
        first_free = -(-len(tokens) // 16)
        table[first_free:] = rng.sample(table[first_free:], 16 - first_free)
        new = rng.choices(range(40, 46), k=rng.randint(2, 9))
        leaf = LeafRow(len(tokens) + len(new) - 1, rng.randrange(40, 48), [20])
        segment = Segment(new, len(tokens), table, 2, sampling, PickContext(tokens, 11))
        segment.leaves = [leaf]

        (kept,) = native.step([replace(segment, slot=slot)], hidden_states=True)
        (afresh,) = native.step([segment], hidden_states=True)
        (expected,) = reference.step([segment])
        assert kept.hidden_states.equal(afresh.hidden_states)
        assert (kept.picks, kept.leaves) == (afresh.picks, afresh.leaves)
        assert (kept.picks, kept.leaves) == (expected.picks, expected.leaves)
        tokens += new


def test_a_native_rollout_is_the_loop_that_defines_it(target):
    backend, rng = engine(target).backend, random.Random(0)
    rollouts = []
    for index in range(12):
        segment = Segment(
            rng.choices(range(200), k=rng.randint(1, 20)),
            0,
            [2 * index, 2 * index + 1],
            int(index > 0),
            replace(PENALISED, seed=index, temperature=index % 2),
            PickContext(prompt_length=4, with_confidence=True),
        )
        rollouts.append(Rollout(segment, 9, [0, 0.05, 0][index % 3], range(index % 3 // 2 * 90)))
    picks = backend.roll_out(rollouts)
    assert picks == Backend.roll_out(backend, rollouts)
    assert picks[0] == []
    assert {len(own) for own in picks[3::3]} == {9}
    for ended_early in (picks[1::3], picks[2::3]):
        assert any(1 < len(own) < 9 for own in ended_early)


@pytest.mark.parametrize("grammar", [None, "start: /a+/"])
def test_a_round_reads_no_more_of_a_long_sequence_than_of_a_short_one(
    endless, monkeypatch, grammar
):
    """It counts what is copied out of token logs, and handed to the extension and the grammar."""
    copied = []

    def watch(owner, name, size):
        original = getattr(owner, name)

        def watched(*arguments):
            result = original(*arguments)
            copied.append(size(arguments, result))
            return result

        monkeypatch.setattr(owner, name, watched)

    watch(TokenLog, "__getitem__", lambda _, tokens: len(tokens))
    watch(GrammarCursor, "allowed_after", lambda arguments, _: len(arguments[1]))
    for name in ("set_pages", "set_counted"):
        watch(_native.Slot, name, lambda arguments, _: len(arguments[2]))

    def copied_in_a_round(length):
        (token,) = letters("a") if grammar else [3]
        setup = SequenceSetup(1, PENALISED, Constraints(grammar=grammar))
        verifier, drafter = Verifier(engine(endless)), ModelDrafter(engine(endless))
        tokens, held, num_rounds = [3, *[token] * (length - 1)], 0, 0
        while num_rounds < 3:
            hashed = TokenLog(tokens).prefix_hash(held)
            update = SequenceUpdate("one", held, hashed, tokens[held:], None if held else setup)
            copied.clear()
            (draft,) = drafter.propose([ProposeEntry(update, 3)])
            (verdict,) = verifier.verify([VerifyEntry(update, [token] * 2, leaves=[Leaf(1, 4)])])
            if all(hasattr(outcome, "tokens") for outcome in (draft, verdict)):  # it is compiled
                tokens, held, num_rounds = [*tokens, token], len(tokens), num_rounds + 1
        return sum(copied)

    assert 0 < copied_in_a_round(4096) == copied_in_a_round(64) < 40
