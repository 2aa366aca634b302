"""What the two services' rounds have in common: updates, leaves, proposals and refusals."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from seedspec.v1 import worker_pb2 as pb
from seedspec.workers.messages import Leaf, Refusal, RefusalReason, SequenceSetup, SequenceUpdate
from seedspec.workers.packed.arrays import (
    PackingError,
    flatten,
    pack_column,
    pack_lists,
    rows,
    split,
    unpack_column,
    unpack_lists,
)
from seedspec.workers.sampling import Proposal

_Outcome = TypeVar("_Outcome")

_REFUSAL_REASONS = {reason.value for reason in RefusalReason}


def pack_updates(updates: Sequence[SequenceUpdate]) -> pb.PackedUpdates:
    return pb.PackedUpdates(
        sequence_ids=[it.sequence_id for it in updates],
        offsets=[it.offset for it in updates],
        prefix_hashes=[it.prefix_hash for it in updates],
        tokens=pack_lists([it.tokens for it in updates]),
        setups={index: it.setup.encode() for index, it in enumerate(updates) if it.setup} or None,
        reusable=pack_lists([it.reusable for it in updates]),
        traceparents=pack_column([it.traceparent for it in updates]),
    )


def unpack_updates(packed: pb.PackedUpdates) -> list[SequenceUpdate]:
    count = len(packed.sequence_ids)
    setups = {index: SequenceSetup.decode(setup) for index, setup in packed.setups.items()}
    if setups and max(setups) >= count:
        raise PackingError("a round's setup is for none of its entries")
    return rows(
        SequenceUpdate,
        packed.sequence_ids[:],
        packed.offsets[:],
        packed.prefix_hashes[:],
        unpack_lists(packed.tokens, count),
        list(map(setups.get, range(count))),
        unpack_lists(packed.reusable, count),
        unpack_column(packed.traceparents, count, ""),
    )


def pack_leaves(leaves: Sequence[Sequence[Leaf]]) -> pb.PackedLeaves | None:
    if not (flat := flatten(leaves)):
        return None
    return pb.PackedLeaves(
        tokens=pb.Lists(lengths=list(map(len, leaves)), values=[it.token for it in flat]),
        indices=[it.index for it in flat],
        chances=[it.chance for it in flat],
    )


def unpack_leaves(packed: pb.PackedLeaves, count: int) -> Sequence[Sequence[Leaf]]:
    if not packed.ListFields():
        return [()] * count
    leaves = rows(Leaf, packed.indices[:], packed.tokens.values[:], packed.chances[:])
    return split(leaves, packed.tokens.lengths, count)


def pack_proposals(proposals: Sequence[Sequence[Proposal]]) -> pb.PackedProposals | None:
    if not (flat := flatten(proposals)):
        return None
    return pb.PackedProposals(
        tokens=pb.Lists(lengths=list(map(len, proposals)), values=[it.token for it in flat]),
        supports=pack_lists([it.support for it in flat]),
        logprobs=flatten(it.logprobs for it in flat),
    )


def unpack_proposals(packed: pb.PackedProposals, count: int) -> Sequence[Sequence[Proposal]]:
    if not packed.ListFields():
        return [()] * count
    tokens = packed.tokens.values[:]
    supports = unpack_lists(packed.supports, len(tokens))
    logprobs = split(packed.logprobs[:], packed.supports.lengths, len(tokens))
    return split(rows(Proposal, tokens, supports, logprobs), packed.tokens.lengths, count)


def pack_refusals(
    outcomes: Sequence[_Outcome | Refusal], empty: _Outcome
) -> tuple[list[_Outcome], dict[int, pb.Refusal] | None]:
    """Returns the outcomes with `empty` in the place of each refusal, and the refusals."""
    refusals = {i: it.encode() for i, it in enumerate(outcomes) if isinstance(it, Refusal)}
    return [empty if isinstance(it, Refusal) else it for it in outcomes], refusals or None


def with_refusals(
    outcomes: Sequence[_Outcome], refusals: Mapping[int, pb.Refusal]
) -> list[_Outcome | Refusal]:
    merged: list[_Outcome | Refusal] = list(outcomes)
    for index, refusal in refusals.items():
        if index >= len(merged):
            raise PackingError("a round's refusal is for none of its entries")
        if refusal.reason not in _REFUSAL_REASONS:
            raise PackingError(f"a round's refusal has the unknown reason {refusal.reason}")
        merged[index] = Refusal.decode(refusal)
    return merged
