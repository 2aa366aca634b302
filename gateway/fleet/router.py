"""Which lane runs each sequence. Any that has its policy gives the same reply, so it may move."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator

from gateway.policies.policy import Policy
from gateway.rounds.lane import Lane
from gateway.rounds.sequence import Sequence

_PREFIX_STEP = 32  # tokens
_PREFIXES_KEPT = 1 << 15  # for each lane
_TOKENS_PER_STREAM = 64  # sharing a verifier with one more stream costs about this much prefill


class _Prefixes:
    """The starts of the prompts that a verifier was lately sent, and so probably holds."""

    def __init__(self, worker_id: str) -> None:
        self.worker_id = worker_id
        self._keys: OrderedDict[int, None] = OrderedDict()

    def longest(self, keys: list[int]) -> int:
        held = (count for count, key in enumerate(keys) if key not in self._keys)
        return _PREFIX_STEP * next(held, len(keys))

    def add(self, keys: list[int]) -> None:
        for key in reversed(keys):  # a prefix's end is of no use without its start
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > _PREFIXES_KEPT:
            self._keys.popitem(last=False)


class Router:
    def __init__(self, is_kept: Callable[[Policy], bool]) -> None:
        """`is_kept` says whether a pause stops a policy's replies."""
        self.lanes: list[Lane] = []
        self.stranded: list[Sequence] = []  # waiting for a verifier with their policy, or a resume
        self._is_kept = is_kept
        self._prefixes: dict[Lane, _Prefixes] = {}

    def __iter__(self) -> Iterator[Sequence]:
        yield from self.stranded
        for lane in self.lanes:
            yield from lane.scheduler

    @property
    def has_open_lane(self) -> bool:
        return any(lane.verifier.is_open for lane in self.lanes)

    @property
    def runs_kept(self) -> bool:
        """Whether a lane still has a sequence that a pause should have stopped."""
        return any(self._is_kept(it.policy) for lane in self.lanes for it in lane.scheduler)

    def may_run(self, lane: Lane, policy: Policy) -> bool:
        return policy.digests <= lane.verifier.resident and not self._is_kept(policy)

    def lanes_for(self, policy: Policy) -> list[Lane]:
        """Returns the lanes that should be given a policy's sequences."""
        lanes = [it for it in self.lanes if it.verifier.is_open and self.may_run(it, policy)]
        lanes = [lane for lane in lanes if not lane.verifier.stalls.has_stalled] or lanes
        return [lane for lane in lanes if lane.shunned_until <= time.monotonic()] or lanes

    def place(self, sequences: Iterable[Sequence]) -> None:
        """Gives each sequence to the lane where it should cost least: by the streams there, less
        the prefill that it saves.
        """
        for sequence in sequences:
            if sequence.ended:
                continue
            if not (lanes := self.lanes_for(sequence.policy)):
                self.stranded.append(sequence)
                continue
            keys = _keys_of(sequence)
            costs = [
                _TOKENS_PER_STREAM * lane.load - self._prefixes_of(lane).longest(keys)
                for lane in lanes
            ]
            lane = lanes[costs.index(min(costs))]
            self._prefixes_of(lane).add(keys)
            lane.submit(sequence)

    def rebalance(self) -> None:
        """Places afresh all the sequences that are not running, as when a verifier connects."""
        queued, self.stranded = self.stranded, []
        for lane in self.lanes:
            queued += lane.scheduler.take_waiting()
        self.place(sorted(queued, key=lambda sequence: sequence.arrived_at))

    def review(self) -> None:
        """Acts on a change in where policies may run. A lane does its part between rounds."""
        stranded, self.stranded = self.stranded, []
        self.place(sorted(stranded, key=lambda sequence: sequence.arrived_at))
        for lane in self.lanes:
            lane.ask_for_review()

    def review_lane(self, lane: Lane) -> None:
        """Takes from a lane the sequences that it may no longer run."""
        lane.awaits_review = False
        self.place(lane.scheduler.take_if(lambda it: not self.may_run(lane, it.policy)))

    def remove(self, lane: Lane) -> None:
        self.lanes.remove(lane)
        self._prefixes.pop(lane, None)

    def _prefixes_of(self, lane: Lane) -> _Prefixes:
        assert lane.verifier.info
        known, worker_id = self._prefixes.get(lane), lane.verifier.info.worker_id
        if known is None or known.worker_id != worker_id:
            known = self._prefixes[lane] = _Prefixes(worker_id)
        return known


def _keys_of(sequence: Sequence) -> list[int]:
    ends = range(_PREFIX_STEP, len(sequence.tokens) + 1, _PREFIX_STEP)
    scope = sequence.cache_salt, sequence.policy.id
    return [hash((scope, sequence.tokens.prefix_hash(end))) for end in ends]
