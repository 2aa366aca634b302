"""What a worker does with entries that are repeated, stale, too large or malformed."""

from dataclasses import replace

import pytest

from draft_service.model_drafter import ModelDrafter
from seedspec.workers.messages import (
    Leaf,
    ProposeEntry,
    RefusalReason,
    VerifyEntry,
)
from seedspec.workers.sampling import Proposal, Sampling
from seedspec_engine.backends.interface import LeafRow, Segment
from tests.support.services import engine
from tests.support.tokenizers import VOCAB_SIZE
from tests.support.updates import PROMPT, SAMPLING, update
from verify_service.verifier import Verifier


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


@pytest.mark.parametrize(
    "leaf",
    [
        *((4, 1, pages) for pages in ([-1], [0], [4], [], [1, 2])),
        *((3, 1, [1]), (5, 1, [1]), (4, VOCAB_SIZE, [1])),
    ],
)
def test_native_code_checks_a_leaf(loaded, leaf):
    assert loaded.backend.step([Segment([1, 2], 3, [0], 2, SAMPLING, leaves=[LeafRow(4, 1, [1])])])
    with pytest.raises(ValueError, match=r"leaf|token"):
        loaded.backend.step([Segment([1, 2], 3, [0], 2, SAMPLING, leaves=[LeafRow(*leaf)])])


def test_discarded_pages_can_be_used_again(loaded, verify):
    before = verify(update(PROMPT * 3))
    loaded.cache.release(["one"])
    replace(loaded, warm_pages=1).return_spare_memory()
    assert verify(update(PROMPT * 3)) == before


@pytest.mark.parametrize(
    "proposals",
    [
        [Proposal(6, [6], [0.0])],
        [Proposal(5, [5], [0.0])] * 3,
        [Proposal(5, [], [])],
        [Proposal(5, [6], [0.0])],
        [Proposal(5, [5, 5], [-0.693, -0.693])],
        [Proposal(5, [5, 6], [0.0])],
        [Proposal(5, [5], [-1.0])],
        [Proposal(5, [5], [float("nan")])],
        [Proposal(5, [5], [1e30])],
    ],
)
def test_malformed_proposals_fail_their_entry_alone(loaded, proposals):
    bad = VerifyEntry(update(PROMPT), [5], proposals=proposals)
    good = VerifyEntry(update(PROMPT[:9], name="other"), [5], proposals=[Proposal(5, [5], [0.0])])
    refusal, verdict = Verifier(loaded).verify([bad, good])
    assert refusal.reason is RefusalReason.FAILED
    assert verdict.tokens


def test_under_the_ratio_rule_a_draft_is_never_cut_for_room(target, loaded):
    other = update(list(range(30)), name="other")  # it leaves 12 places after PROMPT
    drafter = ModelDrafter(engine(target, kv_cache_tokens=64))
    for length, fits in [(12, True), (14, False)]:
        draft, _ = drafter.propose(
            [ProposeEntry(update(PROMPT), length, 0, True), ProposeEntry(other, 0)]
        )
        entry = VerifyEntry(
            update(PROMPT), [5] * length, proposals=[Proposal(5, [5], [0.0])] * length
        )
        verdict, _ = Verifier(loaded).verify([entry, VerifyEntry(other)])
        if fits:
            assert (len(draft.proposals), bool(verdict.tokens)) == (length, True)
        else:
            assert draft.reason is verdict.reason is RefusalReason.NO_ROOM


def test_a_verdict_has_the_hidden_state_of_its_last_token_only_if_asked(target, loaded):
    def verify(tokens, draft=(), leaves=(), asked=True):
        entry = VerifyEntry(update(tokens), draft, leaves=leaves, wants_hidden_state=asked)
        loaded.cache.release(["one", "asking"])
        asking = VerifyEntry(update([5], name="asking"), wants_hidden_state=True)
        return Verifier(loaded).verify([entry, asking])[0]

    assert verify(PROMPT, asked=False).hidden_state == b""
    first = verify(PROMPT)
    (right,) = first.tokens
    second = verify([*PROMPT, right])
    assert len(first.hidden_state) == 2 * loaded.info.hidden_size
    assert verify(PROMPT, [right ^ 1]).hidden_state == first.hidden_state != second.hidden_state
    assert verify(PROMPT, [right]).hidden_state == second.hidden_state
    assert verify(PROMPT, [right ^ 1], [Leaf(0, right)]).hidden_state == second.hidden_state
