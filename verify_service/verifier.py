"""One round of verification: all of a batch's drafts in one pass of the target model."""

from collections.abc import Sequence
from itertools import takewhile

from seedspec.protocol import Refusal, RefusalReason, Verdict, VerifyEntry
from seedspec_engine.backends.interface import NO_TOKEN, Pick
from seedspec_engine.engine import Engine, Extension
from seedspec_engine.sequences import CachedSequence
from verify_service.acceptance import count_accepted


class Verifier:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def verify(self, entries: Sequence[VerifyEntry]) -> list[Verdict | Refusal]:
        # Committed tokens get their pages first, so that no draft crowds out another request.
        opened = self._engine.cache.open([entry.update for entry in entries])
        plans = [
            sequence if isinstance(sequence, Refusal) else self._plan(entry, sequence)
            for entry, sequence in zip(entries, opened, strict=True)
        ]
        picks = iter(self._engine.extend([plan for plan in plans if isinstance(plan, Extension)]))
        return [
            plan if isinstance(plan, Refusal) else self._judge(plan, next(picks)) for plan in plans
        ]

    def _plan(self, entry: VerifyEntry, sequence: CachedSequence) -> Extension:
        update, sampling = entry.update, sequence.setup.sampling
        if entry.prefill_only:
            return Extension(sequence, update.tokens, 0, sampling)
        # No drafter may fail a request: what is invalid, or doesn't fit, is left out.
        draft = list(takewhile(lambda token: token < self._engine.info.vocab_size, entry.draft))
        length = update.offset + len(update.tokens)
        del draft[self._engine.cache.reserve_lookahead(sequence, length, len(draft)) :]
        return Extension(sequence, [*update.tokens, *draft], len(draft) + 1, sampling)

    def _judge(self, extension: Extension, picks: list[Pick]) -> Verdict | Refusal:
        if not picks:
            return Verdict([])
        sequence = extension.sequence
        draft = extension.tokens[len(extension.tokens) - len(picks) + 1 :]
        accepted = count_accepted(draft, [pick.token for pick in picks])
        if picks[accepted].token == NO_TOKEN:
            if accepted == 0:
                return Refusal(RefusalReason.FAILED, "the model's logits are not finite")
            # The reply may end before that position. If it gets there, the next round fails it.
            accepted -= 1
        self._engine.cache.truncate(sequence, len(sequence.tokens) - len(draft) + accepted)
        kept = picks[: accepted + 1]
        return Verdict([pick.token for pick in kept], [p.logprobs for p in kept if p.logprobs])
