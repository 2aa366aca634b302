"""Imports that released docs show, which have since moved."""

from draft_service.token_keeper import TokenKeeper
from seedspec.protocol import Draft, ProposeEntry, Refusal, SequenceSetup, SequenceUpdate
from seedspec.workers.sampling import Sampling
from seedspec.workers.token_log import TokenLog
from seedspec_engine.sequences import CachedSequence


def test_a_drafter_that_was_written_from_the_first_release_drafts():
    class RepeatDrafter(TokenKeeper):
        def propose(self, entries):
            (sequence,) = self.cache.open([entry.update for entry in entries])
            assert isinstance(sequence, CachedSequence | Refusal)
            room = self._reserve(entries[0], sequence, entries[0].num_draft_tokens)
            return [Draft([entries[0].update.tokens[-1]] * room)]

    update = SequenceUpdate(
        "a", 0, TokenLog().prefix_hash(0), [4, 7], SequenceSetup(2, Sampling(0))
    )
    entry = ProposeEntry(update, 3, min_confidence=0.5)
    assert RepeatDrafter("repeat", vocab_size=9).propose([entry]) == [Draft([7, 7, 7])]
    assert entry.is_free
