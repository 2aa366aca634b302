"""Gives each request its policy, and says when that can't be served."""

import asyncio
import logging
import time

import grpc

from gateway.config import GatewayConfig
from gateway.fleet.membership import Fleet
from gateway.policies.catalog import Catalog
from gateway.policies.holds import Hold, Holds
from gateway.policies.keeper import Keeper
from gateway.policies.policy import Policy
from gateway.policies.replica import Replica
from gateway.policies.shortfalls import Shortfall, lacks_of, shortfall, titled
from seedspec.errors import RequestError

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.05


class Serving:
    """The requests' side of the policies: which one each gets, and when it may run."""

    def __init__(self, config: GatewayConfig, keeper: Keeper, fleet: Fleet, holds: Holds) -> None:
        self._keeper, self._fleet, self._holds = keeper, fleet, holds
        self._wait_seconds = config.workers.wait_seconds
        self._is_open = asyncio.Event()  # to new requests
        self._is_open.set()
        self._connected_at = 0.0  # till then, it may have met only verifiers that know less
        self._placed_for: object = None  # what the lanes' sequences were last placed by
        self._all_up_at = time.monotonic()
        self._unheard: list[str] = []  # verifiers that may have later policies than the rest
        keeper.on_change = self.review

    @property
    def catalog(self) -> Catalog:
        """The current policies. It raises RequestError if they are not known."""
        if self._keeper.catalog and self._connected_at:
            return self._keeper.catalog
        cause = self.why_not_ready
        if not (cause and (self._connected_at or self._fleet.can_serve)):
            absent = "drafter" if self._fleet.router.has_open_lane else "verifier"
            cause = f"no {absent} has connected yet"
        raise RequestError(grpc.StatusCode.UNAVAILABLE, cause)

    @property
    def why_not_ready(self) -> str:
        """Why a current policy can't be served, or nothing. Losing the verifiers is no such cause,
        nor is an update for which requests wait.
        """
        keeper, replicas = self._keeper, self._open_replicas
        if not self._connected_at:
            return "the gateway is still connecting to its workers"
        if self._unheard:
            return f"{self._unheard[0]} has not answered, and may have later policies"
        if not (record := keeper.record) or record.base.digest in self._holds.leaving:
            return ""
        for adapters in [{}, *({name: it} for name, it in record.adapters.items())]:
            if lack := shortfall(replicas, titled(record.base, adapters)):
                return lack.cause
        if keeper.catalog or not record.base.path:
            return ""
        return keeper.unreadable or "the tokenizer of the current weights has yet to be read"

    @property
    def warnings(self) -> list[str]:
        """What each verifier is missing, though others may have it."""
        record = self._keeper.record
        needed = titled(record.base, record.adapters) if record else {}
        lacks = (lack for it in self._open_replicas for lack in lacks_of(it, needed))
        return [lack.cause for lack in lacks if lack.is_final]

    async def bind(self, hold: Hold) -> Catalog:
        """Returns the current policies, and has the request hold them all, until it has chosen one.

        It waits while the gateway is paused, and while the base is being replaced in place, and
        while no verifier can say whether another gateway has made an update.
        """
        while True:
            await self._is_open.wait()
            is_unsure = self._may_be_behind and not await self._keeper.catch_up()
            if is_unsure and self._has_given_up:
                raise RequestError(grpc.StatusCode.UNAVAILABLE, "the verifier is gone")
            if is_unsure or self._is_catalog_coming:
                await asyncio.sleep(TICK_SECONDS)
            elif self._is_open.is_set():
                catalog = self.catalog
                self._holds.take(hold, catalog.record.digests)
                return catalog

    async def connect(self) -> None:
        """Takes up the verifiers' policies, once they have been connected to."""
        await self._keeper.sync_all()
        if self._keeper.updatable:
            self._unheard = [link.name for link in self._fleet.verifiers if link.is_unheard]
        self._connected_at = self._all_up_at = time.monotonic()
        self.review()

    async def run(self) -> None:
        """Runs until it is cancelled."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            if all(link.info for link in self._fleet.verifiers):
                self._all_up_at = time.monotonic()
            self._keeper.tend()
            self._wait_for_unheard()
            self.review()
            self._fail_stranded()

    def review(self) -> None:
        """Acts on a pause, or on a change in what the verifiers have."""
        holds, replicas, record = self._holds, self._keeper.replicas, self._keeper.record
        holds.leaving = frozenset(it.leaving for it in replicas if it.leaving)
        is_leaving = record is not None and record.base.digest in holds.leaving
        is_cut_off = not replicas and self._may_be_behind and not self._has_given_up
        if holds.is_paused or is_leaving or is_cut_off or self._unheard:
            self._is_open.clear()
        else:
            self._is_open.set()
        state = holds.keeps_replies, holds.leaving, {it: it.link.resident for it in replicas}
        if state != self._placed_for:
            self._placed_for = state
            self._fleet.router.review()

    @property
    def _open_replicas(self) -> list[Replica]:
        return [replica for replica in self._keeper.replicas if replica.link.is_open]

    @property
    def _may_be_behind(self) -> bool:
        """Whether its verifiers allow updates, or did when it last had any."""
        keeper = self._keeper
        may_update = keeper.updatable if keeper.replicas else keeper.heard_at
        return bool(self._connected_at and may_update)

    @property
    def _has_given_up(self) -> bool:
        """Whether no verifier has answered for as long as requests wait for one."""
        heard_at = self._keeper.heard_at or self._connected_at
        return time.monotonic() - heard_at >= self._wait_seconds

    @property
    def _is_catalog_coming(self) -> bool:
        """Whether the current base's tokenizer will be read, once a verifier has that base."""
        keeper, replicas = self._keeper, self._open_replicas
        if keeper.catalog or keeper.unreadable or not (keeper.record and keeper.record.base.path):
            return False
        lack = shortfall(replicas, titled(keeper.record.base, {}))
        return bool(replicas) and not (lack and lack.is_final)

    @property
    def _has_waited(self) -> bool:
        """Whether verifiers that are down have had their time to come back."""
        return time.monotonic() - self._all_up_at >= self._wait_seconds

    def _wait_for_unheard(self) -> None:
        unheard = {link.name for link in self._fleet.verifiers if link.is_unheard}
        self._unheard = [name for name in self._unheard if name in unheard]
        if self._unheard and self._has_waited:
            names = " or ".join(self._unheard)
            logger.warning("serving without a word from %s, whose policies may be later", names)
            self._unheard = []

    def _fail_stranded(self) -> None:
        """Fails the replies whose policy every verifier has tried in vain to load."""
        router = self._fleet.router
        if not router.stranded or not (
            self._has_waited or all(it.info for it in self._fleet.verifiers)
        ):
            return
        lacks: dict[Policy, Shortfall | None] = {}
        for sequence in router.stranded:
            if (policy := sequence.policy) not in lacks:
                adapters = {policy.model.name: policy.adapter} if policy.adapter else {}
                lacks[policy] = shortfall(self._open_replicas, titled(policy.base, adapters))
            if (lack := lacks[policy]) and lack.is_final and not self._holds.is_kept(policy):
                sequence.fail(RequestError(grpc.StatusCode.UNAVAILABLE, lack.cause))
