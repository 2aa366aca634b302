"""One round of verification: all of a batch's drafts in one pass of the target model."""

import math
from collections.abc import Sequence
from itertools import takewhile

from seedspec.grammar import GrammarError
from seedspec.protocol import Refusal, RefusalReason, Verdict, VerifyEntry
from seedspec.types import TokenLogprobs
from seedspec_engine.backends.interface import NO_TOKEN, Pick
from seedspec_engine.engine import Engine, Extended, Extension
from seedspec_engine.entry_checks import problem_with_proposals
from seedspec_engine.hidden_states import encode_state
from seedspec_engine.sequences import CachedSequence
from verify_service.acceptance import count_accepted, within

_MASK_SECONDS = 0.25  # for one draft: a slow grammar and a replay's long draft would stall a round
_NOT_FINITE = Refusal(RefusalReason.FAILED, "the model's logits are not finite")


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
        outputs = iter(
            self._engine.extend(
                [plan for plan in plans if isinstance(plan, Extension)],
                hidden_states=any(entry.wants_hidden_state for entry in entries),
            )
        )
        return [
            plan if isinstance(plan, Refusal) else self._judge(entry, plan, next(outputs))
            for entry, plan in zip(entries, plans, strict=True)
        ]

    def _plan(self, entry: VerifyEntry, sequence: CachedSequence) -> Extension | Refusal:
        update, sampling, scored = entry.update, sequence.setup.sampling, entry.scored_tokens
        vocab_size = self._engine.info.vocab_size
        scoring_rows = len(update.tokens) - (not entry.prefill_only)
        if scored and (len(scored) > scoring_rows or max(scored) >= vocab_size):
            return Refusal(RefusalReason.FAILED, "malformed entry: it can't score those tokens")
        if problem := problem_with_proposals(entry.draft, entry.proposals):
            return Refusal(RefusalReason.FAILED, f"malformed entry: {problem}")
        if entry.prefill_only:
            return Extension(sequence, update.tokens, 0, sampling, scored_tokens=scored)

        # No drafter may fail a request: what is invalid, masked, or doesn't fit is left out.
        draft = list(takewhile(lambda token: token < vocab_size, entry.draft))
        length = update.offset + len(update.tokens)
        room = self._engine.cache.reserve_lookahead(sequence, length, len(draft))
        if entry.proposals and room < len(draft):  # a shorter draft would change the reply
            return Refusal(RefusalReason.NO_ROOM, "the whole draft does not fit")
        del draft[room:]
        try:
            seconds = math.inf if entry.proposals else _MASK_SECONDS
            masks = sequence.masks_after(update.tokens, draft, seconds)
        except GrammarError as error:
            return Refusal(RefusalReason.GRAMMAR, str(error))
        if masks is not None:
            del draft[len(masks) - 1 :]
        elif not entry.proposals:
            for leaf in entry.leaves[: len(draft)]:
                if leaf.index < len(draft) and leaf.token < vocab_size:
                    self._engine.cache.add_branch(sequence, length + leaf.index, leaf.token)
        # The first token that was left out is still judged: only the residual may take its place.
        proposals = [within(each, vocab_size) for each in entry.proposals[: len(draft) + 1]]
        tokens = [*update.tokens, *draft]
        return Extension(
            sequence, tokens, len(draft) + 1, sampling, masks, scored, proposals=proposals
        )

    def _judge(
        self, entry: VerifyEntry, extension: Extension, output: Extended
    ) -> Verdict | Refusal:
        sequence, picks, scores = extension.sequence, output.own.picks, output.own.scores
        if any(pick.token == NO_TOKEN for pick in (*scores, *picks[:1])):
            return _NOT_FINITE
        # The reply may end before a later position that has no token. If not, it fails then.
        usable = list(takewhile(lambda pick: pick.token != NO_TOKEN, picks))
        draft = extension.tokens[len(extension.tokens) - len(picks) + 1 :]
        accepted = count_accepted(draft[: len(usable) - 1], [pick.token for pick in usable])
        kept, position = usable[: accepted + 1], len(sequence.tokens) - len(draft) + accepted
        states, last_row = output.own.hidden_states, accepted
        for branch, leaf in zip(sequence.branches, output.branches, strict=True):
            is_right = kept and (branch.position, branch.token) == (position, kept[-1].token)
            if is_right and leaf.picks[0].token != NO_TOKEN:
                self._engine.cache.take_branch(sequence, branch)
                kept += leaf.picks
                states, last_row = leaf.hidden_states, 0
                break
        else:
            self._engine.cache.truncate(sequence, position)
        state = b""
        if entry.wants_hidden_state and kept and states is not None:
            state = encode_state(states[last_row])
        return Verdict([pick.token for pick in kept], _logprobs(kept), _logprobs(scores), state)


def _logprobs(picks: Sequence[Pick]) -> list[TokenLogprobs]:
    return [pick.logprobs for pick in picks if pick.logprobs]
