"""Keeps the sampling masks of one round's verdicts within one message."""

from typing import TypeAlias

import grpc

from gateway.rounds.scheduler import Work
from gateway.rounds.sequence import Sequence
from seedspec.errors import InvalidRequestError, RequestError
from seedspec.transport.rpc import MAX_MESSAGE_BYTES
from seedspec.workers.messages import MASK_ID_BYTES, Draft, WorkerInfo

MOST_MASK_IDS = MAX_MESSAGE_BYTES // 2 // MASK_ID_BYTES

_Round: TypeAlias = list[tuple[Work[Sequence], Draft]]


def fit_masks(round_: _Round, verifier: WorkerInfo) -> _Round:
    """Returns the work whose masks are sure to fit, in order, with drafts cut if they must be.

    A message that outgrew gRPC's limit would fail every request in the round. A mask's size is
    known only after the step, so each counts as the largest that it could be. What is left out goes
    first in the next round, and work that wants no masks is never left out.
    """
    masked = [(work.sequence, draft) for work, draft in round_ if _wants_masks(work)]
    if not verifier.returns_sampling_masks:
        cause = "a verifier is of a release that lacks return_sampling_mask: upgrade it"
        for sequence, _ in masked:
            sequence.fail(RequestError(grpc.StatusCode.FAILED_PRECONDITION, cause))
        masked = []
    elif sum(_most_ids(*each) for each in masked) <= MOST_MASK_IDS:
        return round_
    room, taken = MOST_MASK_IDS, {}
    for sequence, draft in sorted(masked, key=lambda each: -each[0].num_rounds_left_out):
        if _most_ids(sequence, draft) > MOST_MASK_IDS:
            if draft.proposals:  # a shorter draft would change the reply
                problem = "needs top_k under --acceptance ratio with such long drafts"
                sequence.fail(InvalidRequestError("return_sampling_mask", problem))
                continue
            draft = draft.cut(MOST_MASK_IDS // sequence.most_mask_ids - 1)
        if (wanted := _most_ids(sequence, draft)) <= room:
            room, taken[sequence], sequence.num_rounds_left_out = room - wanted, draft, 0
        else:
            sequence.num_rounds_left_out += 1
    return [
        (work, taken.get(work.sequence, draft))
        for work, draft in round_
        if work.sequence in taken or not _wants_masks(work)
    ]


def _wants_masks(work: Work[Sequence]) -> bool:
    return work.sequence.most_mask_ids > 0 and work.samples


def _most_ids(sequence: Sequence, draft: Draft) -> int:
    return (len(draft.tokens) + 1) * sequence.most_mask_ids
