"""What a worker does with entries that are repeated, stale, too large or malformed."""

from dataclasses import replace

import pytest

from draft_service.model_drafter import ModelDrafter
from seedspec.protocol import (
    Leaf,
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
    right = ModelDrafter(engine(target)).propose([ProposeEntry(update(PROMPT), 5)])[0].tokens
    assert verify(update(PROMPT), right[:4]).tokens == right
    for index in range(4):
        for mistake in (right[index] ^ 1, VOCAB_SIZE):
            draft = [*right[:index], mistake, *right[index + 1 : 4]]
            assert verify(update(PROMPT), draft).tokens == right[: index + 1]


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_leaf_gives_the_bits_of_plain_decoding_at_every_slot_of_a_page(target, backend):
    loaded = engine(target, backend=backend)
    sampling = replace(SAMPLING, frequency_penalty=0.5)

    def verify(tokens, offset, name, draft=(), leaves=()):
        entry = VerifyEntry(update(tokens, offset, name, sampling), draft, leaves=leaves)
        return Verifier(loaded).verify([entry])[0]

    tokens, logprobs = [*PROMPT], []
    while len(logprobs) < 22:
        verdict = verify(tokens, len(tokens) - 1 if logprobs else 0, "plain")
        tokens += verdict.tokens
        logprobs += verdict.logprobs
    reply = tokens[len(PROMPT) :]
    for index in range(18):
        loaded.cache.release(["plain", "one"])
        draft = [*reply[:index], reply[index] ^ 1, 5]
        leaves = [Leaf(index + 1, reply[index]), Leaf(index, reply[index])]
        assert verify(PROMPT, 0, "one", draft, leaves).logprobs == logprobs[: index + 2]
        held = len(PROMPT) + index + 1  # the next round reads the leaf's keys and values
        assert verify(tokens[: held + 1], held, "one").logprobs == [logprobs[index + 2]]
    loaded.cache.release(["one"])
    assert loaded.cache.pages.num_free == loaded.cache.pages.num_pages


def test_leaves_that_are_invalid_or_have_no_room_are_left_out(loaded, verify):
    for prompt, leaf in [
        (PROMPT, lambda right: Leaf(1, right)),
        (PROMPT, lambda _: Leaf(0, VOCAB_SIZE)),
        (PROMPT * 3, lambda right: Leaf(0, right)),
    ]:
        plain = verify(update(prompt))
        entry = VerifyEntry(update(prompt), [plain.tokens[0] ^ 1], leaves=[leaf(plain.tokens[0])])
        assert Verifier(loaded).verify([entry]) == [plain]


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


@pytest.mark.parametrize("page", [-1, 0, 4])
def test_native_code_checks_a_forked_page(loaded, page):
    with pytest.raises(ValueError, match="fork"):
        loaded.backend.step([Segment([1], 3, [0], 1, SAMPLING, forked_page=page)])


def test_discarded_pages_can_be_used_again(loaded, verify):
    before = verify(update(PROMPT * 3))
    loaded.cache.release(["one"])
    replace(loaded, warm_pages=1).return_spare_memory()
    assert verify(update(PROMPT * 3)) == before
