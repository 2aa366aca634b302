"""The rows of a step that reach the head, each with all that its pick depends on."""

from collections.abc import Sequence
from dataclasses import dataclass

from seedspec.workers.sampling import Proposal, Sampling
from seedspec_engine.backends.cuda.batch import Run
from seedspec_engine.backends.cuda.counts import Past, Tally
from seedspec_engine.backends.interface import PickContext, Segment

HEAD_ROWS = 256  # whose logits exist at once

_LEAF_CONTEXT = PickContext()


@dataclass(slots=True)
class Row:
    sampling: Sampling
    context: PickContext
    index: int  # among its segment's picks
    position: int  # of the token that it picks
    scored_token: int | None = None  # if it picks none
    past: Past | None = None  # if it has penalties
    recent: Sequence[int] = ()  # then, the tokens between its past and its position

    @property
    def proposal(self) -> Proposal | None:
        proposals = self.context.proposals
        return proposals[self.index] if 0 <= self.index < len(proposals) else None


def past_of(segment: Segment, tally: Tally) -> Past | None:
    """Returns the tokens before its first pick, if its picks have penalties."""
    if not (segment.num_picks and segment.sampling.has_penalties):
        return None
    own = segment.tokens[: len(segment.tokens) - segment.num_picks + 1]
    return Past(tally, segment.context, segment.start, own)


def head_rows(run: Run, past: Past | None) -> list[Row]:
    """Returns those of a run's rows that score or pick. They are its last."""
    segment, _, begin, end, leaf = run
    tokens, sampling, context = segment.tokens, segment.sampling, segment.context
    first_pick, rows = len(tokens) - segment.num_picks, []
    if leaf:
        recent = [*tokens[first_pick + 1 : begin], leaf.token]
        return [Row(sampling, _LEAF_CONTEXT, 0, leaf.position + 1, None, past, recent)]
    for number in range(max(begin, first_pick - len(segment.scored_tokens)), end):
        row = Row(sampling, context, number - first_pick, segment.start + number + 1)
        if number < first_pick:
            row.scored_token = segment.scored_tokens[row.index]
        elif past:
            row.past, row.recent = past, tokens[first_pick + 1 : number + 1]
        rows.append(row)
    return rows
