"""A verifier's record of the current policies, and which bases and adapters it keeps loaded."""

import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import grpc

from seedspec.errors import RequestError, StartupError
from seedspec.transport.update_access import UpdateAccess
from seedspec.workers.policies import HOLD_SECONDS, Policies, Source
from seedspec_engine.engine import Engine
from seedspec_engine.policies.reloading import Candidate, Reloader
from seedspec_engine.policies.residents import Base

_POLL_SECONDS = 0.1  # for holds that lapse, and callers that leave


class Status(NamedTuple):
    policies: Policies
    resident: set[str]
    leaving: str


class _Hold(NamedTuple):
    digests: Collection[str]
    renewed_at: float


class PolicyStore:
    """Keeps loaded what the current policies name and what gateways hold, and nothing else.

    policy.proto describes each call. Any thread may make one.
    """

    def __init__(self, engine: Engine, reloader: Reloader, access: UpdateAccess) -> None:
        assert engine.info.policies
        self.policies = self._starting = engine.info.policies
        self._residents, self._reloader, self._access = engine.residents, reloader, access
        self._changed = threading.Condition()  # it guards the record, the holds and the residents
        # By gateway. A load is held under its digest too, until that gateway has heard of it.
        self._holds: dict[tuple[str, str], _Hold] = {}
        self._loading = threading.Lock()  # of bases
        self._leaving = self._successor = ""
        self._freeing = ThreadPoolExecutor(1, "freeing")  # it waits for a round, and calls don't

    def hold(self, gateway_id: str, digests: Collection[str]) -> Status:
        with self._changed:
            self._holds[gateway_id, ""] = _Hold(digests, time.monotonic())
            for digest in filter(None, digests):
                self._holds.pop((gateway_id, digest), None)
            self._sweep()
            current = self.policies.base.digest
            # A base that was replaced in place stays gone while its successor awaits `publish`.
            is_replaced = self._leaving == current != self._successor
            is_leaving = is_replaced and self._successor in self._residents.bases
            leaving = self._leaving if is_leaving or self._loading.locked() else ""
            return Status(self.policies, self._residents.digests, leaving)

    def publish(self, policies: Policies, made_from: int | None) -> Policies:
        with self._changed:
            held = self.policies.version
            if policies.version > held and (made_from is None or made_from >= held):
                self.policies = policies
                if policies.base.digest != self._starting.base.digest:
                    self._residents.default = ""
                self._sweep()
            return self.policies

    def resident_base(self, digest: str) -> Base:
        if (base := self._residents.bases.get(digest)) is None:
            raise RequestError(grpc.StatusCode.NOT_FOUND, "that base is not loaded")
        return base

    def inspect(self, path: str) -> Candidate:
        with self._reloader.opened(Source(path=self._access.resolve(path))) as candidate:
            return candidate

    def load_base(self, gateway_id: str, wanted: Source, is_awaited: Callable[[], bool]) -> Source:
        if wanted.digest != self._starting.base.digest:
            if wanted.digest and not wanted.path:
                raise StartupError("it was started with other weights")
            wanted = replace(wanted, path=self._access.resolve(wanted.path))
        with self._loading:
            with self._changed:
                if base := self._residents.bases.get(wanted.digest):
                    return self._held_for(gateway_id, base.source)
                self._leaving = self._successor = ""
            with self._reloader.opened(wanted) as candidate:
                base = self._reloader.load(candidate, self._make_room(candidate, is_awaited))
            with self._changed:
                self._successor = base.source.digest
                self._residents.bases.setdefault(self._successor, base)
                return self._held_for(gateway_id, base.source)

    def load_adapter(self, gateway_id: str, wanted: Source) -> Source:
        root = None  # those of --lora-modules may be anywhere
        if wanted not in self._starting.adapters.values():
            root = self._access.root
            wanted = replace(wanted, path=self._access.resolve(wanted.path))
        source, adapter = self._reloader.load_adapter(wanted, root)
        with self._changed:
            self._residents.adapters.setdefault(source.digest, adapter)
            return self._held_for(gateway_id, source)

    def close(self) -> None:
        self._freeing.shutdown(wait=False)

    def _held_for(self, gateway_id: str, source: Source) -> Source:
        self._holds[gateway_id, source.digest] = _Hold([source.digest], time.monotonic())
        return source

    def _held(self) -> set[str]:
        """Returns what gateways hold, and forgets the holds that have lapsed."""
        horizon = time.monotonic() - HOLD_SECONDS
        self._holds = {key: it for key, it in self._holds.items() if it.renewed_at > horizon}
        return {digest for hold in self._holds.values() for digest in hold.digests}

    def _sweep(self) -> None:
        if unneeded := self._residents.digests - self.policies.digests - self._held():
            self._freeing.submit(self._reloader.free, unneeded, self._residents.remove(unneeded))
        self._changed.notify_all()

    def _make_room(self, candidate: Candidate, is_awaited: Callable[[], bool]) -> list[Base]:
        """Waits until a candidate fits, as older bases' replies end.

        None makes way until the candidate is known to be sound. The current base goes last: it is
        then returned, in a list, and has yet to be freed.
        """
        is_sound = False
        while not self._fits(candidate):
            if not is_awaited():
                raise RequestError(grpc.StatusCode.CANCELLED, "its caller gave up while it waited")
            with self._changed:
                current = self.policies.base.digest
                if candidate.wanted.digest not in ("", current):
                    raise StartupError(f"there is no room for {candidate.files.title}")
                if is_sound:
                    others = (it for it in self._residents.bases if it != current)
                    self._leaving = victim = next(others, current)
                    if victim == current and victim not in self._held():
                        return self._residents.remove([victim])
                    self._changed.wait(_POLL_SECONDS)
                    self._sweep()
                    continue
            self._reloader.rehearse(candidate)
            is_sound = True
        return []

    def _fits(self, candidate: Candidate) -> bool:
        """Returns whether it fits now. Bases that were dropped have then been freed."""
        self._freeing.submit(int).result()
        fits = self._reloader.fits_beside(candidate)
        self._freeing.submit(int).result()  # one may have been dropped since
        return fits
