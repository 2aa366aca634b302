"""What a worker does with entries that are repeated, stale, too large or malformed."""

from dataclasses import replace

import pytest

from draft_service.model_drafter import ModelDrafter
from seedspec.protocol import (
    ProposeEntry,
    RefusalReason,
    Sampling,
    SequenceSetup,
    SequenceUpdate,
    VerifyEntry,
)
from seedspec.token_log import TokenLog
from seedspec_engine.backends.interface import Segment
from tests.support.services import engine
from tests.support.tokenizers import VOCAB_SIZE
from verify_service.verifier import Verifier

SAMPLING = Sampling(seed=1, logprobs=1)
PROMPT = list(range(10, 30))


def update(tokens, offset=0, name="one", sampling=SAMPLING):
    setup = None if offset else SequenceSetup(len(PROMPT), sampling)
    return SequenceUpdate(
        name, offset, TokenLog(tokens).prefix_hash(offset), tokens[offset:], setup
    )


@pytest.fixture
def loaded(target):
    return engine(target, kv_cache_tokens=64)


@pytest.fixture
def verify(loaded):
    verifier = Verifier(loaded)
    return lambda one, draft=(): verifier.verify([VerifyEntry(one, draft)])[0]


def test_a_draft_is_accepted_up_to_its_first_mistake(target, verify):
    (right,) = ModelDrafter(engine(target)).propose([ProposeEntry(update(PROMPT), 5)])
    assert verify(update(PROMPT), right[:4]).tokens == right
    for index in range(4):
        for mistake in (right[index] ^ 1, VOCAB_SIZE):
            draft = [*right[:index], mistake, *right[index + 1 : 4]]
            assert verify(update(PROMPT), draft).tokens == right[: index + 1]


def test_a_call_can_be_retried(verify):
    tokens = [*PROMPT, *verify(update(PROMPT)).tokens]
    step = update(tokens, len(PROMPT))
    assert verify(step, [1, 2]) == verify(step, [1, 2]) == verify(update(tokens))


def test_a_sequence_that_is_not_held_is_asked_for_whole(verify):
    for stale in (update(PROMPT, 5, "other"), update([9, *PROMPT], 5), update(PROMPT * 2, 25)):
        verify(update(PROMPT))
        assert verify(stale).reason is RefusalReason.UNKNOWN_SEQUENCE


def test_a_published_page_is_never_written_again(verify):
    verify(update(PROMPT))
    assert verify(update([*PROMPT[:5], 1, 2], 5)).reason is RefusalReason.UNKNOWN_SEQUENCE


def test_no_room_until_pages_are_released(loaded, verify):
    verify(update(PROMPT * 2))
    assert verify(update(PROMPT, name="two")).reason is RefusalReason.NO_ROOM
    loaded.cache.release(["one"])
    assert len(verify(update(PROMPT, name="two")).tokens) == 1


@pytest.mark.parametrize(
    "bad",
    [
        update([], name="bad"),
        update([VOCAB_SIZE], name="bad"),
        update([1] * 65, name="bad"),
        update([1], name="bad", sampling=Sampling(0, temperature=float("nan"))),
        update([1], name="bad", sampling=Sampling(0, top_k=2**31)),
        replace(update([1], name="bad"), setup=None),
        update([1], name="one"),
    ],
)
def test_a_malformed_entry_fails_alone(loaded, verify, bad):
    good, refused = Verifier(loaded).verify([VerifyEntry(update(PROMPT)), VerifyEntry(bad)])
    assert refused.reason is RefusalReason.FAILED
    assert good == verify(update(PROMPT))


@pytest.mark.parametrize(
    ("tokens", "start", "table", "picks"),
    [
        ([], 0, [0], 0),
        ([-1], 0, [0], 1),
        ([VOCAB_SIZE], 0, [0], 1),
        ([1], -1, [0], 1),
        ([1], 16, [0], 1),
        ([1], 0, [4], 1),
        ([1], 0, [-1], 1),
        ([1], 0, [0], 2),
    ],
)
def test_native_code_checks_its_own_bounds(loaded, tokens, start, table, picks):
    with pytest.raises(ValueError, match=r"segment|token|page"):
        loaded.backend.step([Segment(tokens, start, table, picks, SAMPLING)])


def test_discarded_pages_can_be_used_again(loaded, verify):
    before = verify(update(PROMPT * 3))
    loaded.cache.release(["one"])
    replace(loaded, warm_pages=1).return_spare_memory()
    assert verify(update(PROMPT * 3)) == before
