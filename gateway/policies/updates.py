"""What an administrator may do to a running gateway, for both fronts."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import grpc
from opentelemetry import trace

from gateway.config import GatewayConfig
from gateway.fleet.links import Metadata, WorkerError, WorkerLink
from gateway.fleet.membership import Fleet
from gateway.memory import queue_is_full
from gateway.observing.metrics import Metrics
from gateway.observing.updates import watching_update
from gateway.policies.catalog import Catalog
from gateway.policies.drafters import keep_drafters
from gateway.policies.holds import Holds
from gateway.policies.keeper import Keeper
from gateway.policies.replica import Replica
from gateway.policies.serving import TICK_SECONDS, Serving
from seedspec.errors import InvalidRequestError, RequestError, StartupError, one_line
from seedspec.transport.tracing import traceparent_of
from seedspec.types import ModelInfo, PauseMode
from seedspec.workers.policies import MAX_ADAPTERS, Policies, Source, problem_with_name
from seedspec.workers.sampling import Acceptance

logger = logging.getLogger(__name__)

T = TypeVar("T")
_Worker = TypeVar("_Worker")

Headers: TypeAlias = Mapping[str, str]

MOST_WAITING = 256  # updates, behind the one that runs
_MOST_LOSSES = 10  # after so many, the update may be what ends the workers


class Updates:
    """Changes the policies, one update at a time. A front calls `Gateway.administering` first.

    A fault in a folder is an InvalidRequestError for the field `path`, and changes nothing. An
    update that has begun runs to its end, even if its client leaves.
    """

    def __init__(
        self,
        config: GatewayConfig,
        keeper: Keeper,
        serving: Serving,
        fleet: Fleet,
        holds: Holds,
        metrics: Metrics,
    ) -> None:
        self._config, self._keeper, self._serving = config, keeper, serving
        self._fleet, self._holds, self._metrics = fleet, holds, metrics
        self._lock, self._num_waiting = asyncio.Lock(), 0

    async def run(self) -> None:
        """Runs until it is cancelled, if it has anything to do."""
        await keep_drafters(self._config, self._keeper, self._fleet, self._lock)

    async def update_weights(
        self, path: str, headers: Headers, *, abort: bool = False, weight_version: str = ""
    ) -> ModelInfo:
        """Makes a checkpoint the base. Replies under way finish on theirs, unless `abort`."""
        if weight_version and (problem := problem_with_name(weight_version)):
            raise InvalidRequestError("weight_version", problem)
        ended = _aborted("an update of the weights")

        async def abort_leaving() -> None:
            while abort:
                self._holds.abort(lambda it: not self._holds.leaving.isdisjoint(it.digests), ended)
                await asyncio.sleep(TICK_SECONDS)

        async def update(span: trace.Span) -> ModelInfo:
            wanted, codecs = Source(path=self._config.access.resolve(path)), self._keeper.codecs
            files_digest = await self._on_verifiers(lambda it: codecs.read(it, wanted))
            aborting = asyncio.create_task(abort_leaving())
            try:
                base = await self._load(replace(wanted, files_digest=files_digest), True, span)
            finally:
                aborting.cancel()
            catalog = await self._commit(
                lambda record: replace(record, base=base, weight_version=weight_version), base
            )
            if abort:
                self._holds.abort(lambda hold: base.digest not in hold.digests, ended)
            return _described(span, catalog.base.model)

        return await self._alone("update_weights", headers, update)

    async def update_draft(self, path: str, headers: Headers) -> None:
        """Gives the drafters new weights, which changes no reply."""
        if self._config.draft.acceptance is Acceptance.ratio:
            raise _refusal("under --acceptance ratio a reply depends on the drafter's weights")
        if not self._config.drafters:
            raise _refusal("there is no drafter")

        async def update(span: trace.Span) -> None:
            wanted, record = Source(path=self._config.access.resolve(path)), await self._record()
            version = max(record.draft_version + 1, time.time_ns())
            metadata = self._config.access.metadata + _trace_of(span)
            draft = await self._on_each(
                lambda: _updatable([link for link in self._fleet.drafters if link.info]),
                lambda link: link.update(wanted, version, metadata),
                "drafter",
            )
            await self._keeper.commit(lambda it: replace(it, draft=draft, draft_version=version))

        await self._alone("update_draft", headers, update)

    async def load_adapter(
        self, name: str, path: str, headers: Headers, *, replaces: bool = False
    ) -> ModelInfo:
        """Serves a PEFT folder under a name, which must be free unless it `replaces`."""
        if problem := problem_with_name(name):
            raise InvalidRequestError("name", problem)
        if name == self._config.served_name:
            raise InvalidRequestError("name", f"{name!r} is the base model's")

        def with_adapter(record: Policies, adapter: Source) -> Policies:
            if name in record.adapters and not replaces:
                problem = f"the adapter {name!r} is loaded already; unload it, or load in place"
                raise InvalidRequestError("name", problem)
            if len(adapters := {**record.adapters, name: adapter}) > MAX_ADAPTERS:
                raise InvalidRequestError("name", f"{MAX_ADAPTERS} adapters are loaded; unload one")
            # Names of one adapter take its latest folder, which is the likeliest to last.
            alike = [key for key, it in adapters.items() if it.digest == adapter.digest]
            return replace(record, adapters=adapters | dict.fromkeys(alike, adapter))

        async def update(span: trace.Span) -> ModelInfo:
            wanted = Source(path=self._config.access.resolve(path))
            with_adapter(await self._record(), wanted)  # so that nothing is loaded in vain
            adapter = await self._load(wanted, False, span)
            catalog = await self._commit(lambda record: with_adapter(record, adapter), adapter)
            return _described(span, catalog.adapters[name].model)

        return await self._alone("load_adapter", headers, update)

    async def unload_adapter(self, name: str, headers: Headers) -> None:
        """Frees an adapter's name. Replies under way finish on it."""

        def without_adapter(record: Policies) -> Policies:
            if name not in record.adapters:
                problem = f"no adapter is loaded as {one_line(name, 100)!r}"
                raise RequestError(grpc.StatusCode.NOT_FOUND, problem)
            return replace(record, adapters={k: v for k, v in record.adapters.items() if k != name})

        async def update(_: trace.Span) -> None:
            await self._record()
            await self._keeper.commit(without_adapter)

        await self._alone("unload_adapter", headers, update)

    @property
    def is_paused(self) -> bool:
        return self._holds.is_paused

    @property
    def num_paused_requests(self) -> int:
        """The requests that have begun, and that a pause keeps."""
        return len(self._holds) if self._holds.keeps_replies else 0

    async def pause(self, mode: PauseMode, headers: Headers, *, clear_cache: bool = False) -> None:
        """Has this gateway's new requests wait for `resume`, and get the policies of that moment.

        It returns once those that have begun have been aborted, have ended, or have stopped.
        """
        holds, router = self._holds, self._fleet.router
        with watching_update("pause", headers, self._metrics):
            holds.is_paused, holds.keeps_replies = True, mode == "keep"
            self._serving.review()
            if mode == "abort":
                holds.abort(lambda _: True, _aborted("a pause"))
            while holds.is_paused and (router.runs_kept if holds.keeps_replies else len(holds)):  # noqa: ASYNC110
                await asyncio.sleep(TICK_SECONDS / 5)
        if clear_cache:  # a failure here would leave the gateway paused, and its caller unaware
            resets = map(Replica.reset_prefix_cache, self._keeper.updatable)
            await asyncio.gather(*resets, self._reset_drafters(), return_exceptions=True)

    def resume(self) -> None:
        self._holds.is_paused = self._holds.keeps_replies = False
        self._serving.review()

    async def reset_prefix_cache(self, headers: Headers) -> None:
        """Empties the workers' prefix caches. No reply changes."""
        with watching_update("reset_prefix_cache", headers, self._metrics):
            await self._on_verifiers(Replica.reset_prefix_cache)
            await self._reset_drafters()

    async def _reset_drafters(self) -> None:
        key = self._config.access.metadata
        resets = [it.reset_prefix_cache(key) for it in self._fleet.drafters if it.info]
        await asyncio.gather(*resets, return_exceptions=True)  # theirs only cost drafts

    async def _alone(
        self, kind: str, headers: Headers, update: Callable[[trace.Span], Coroutine[Any, Any, T]]
    ) -> T:
        async def run() -> T | Exception:
            try:
                with self._keeper.updating(), watching_update(kind, headers, self._metrics) as span:
                    try:
                        return await update(span)
                    except StartupError as error:
                        raise InvalidRequestError("path", str(error)) from error
            except Exception as error:  # it is the caller's, and must not end the gateway
                return error
            finally:
                self._lock.release()

        if self._num_waiting >= MOST_WAITING:
            raise queue_is_full(f"{MOST_WAITING} updates")
        self._num_waiting += 1
        try:
            await self._lock.acquire()
        finally:
            self._num_waiting -= 1
        outcome = await asyncio.shield(self._keeper.spawn(run()))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _record(self) -> Policies:
        async def catch_up(_: Replica) -> None:
            await self._keeper.catch_up()

        await self._on_verifiers(catch_up)
        assert self._keeper.record
        return self._keeper.record

    async def _load(self, wanted: Source, is_base: bool, span: trace.Span) -> Source:
        """Loads a source on every verifier, and holds it there until the update ends."""

        async def load(replica: Replica) -> Source:
            source = await replica.load(wanted, is_base, _trace_of(span))
            self._keeper.staged.add(source.digest)
            return source

        await self._keeper.sync_all()  # they may then drop what no reply needs any longer
        return await self._on_verifiers(load)

    async def _commit(self, edit: Callable[[Policies], Policies], added: Source) -> Catalog:
        """Publishes an edit, and waits for verifiers that have connected since the source was
        loaded, as its folder may go once the update has returned.
        """
        keeper = self._keeper
        catalog = await keeper.commit(edit)

        def is_awaited(replica: Replica) -> bool:
            is_current = keeper.record is not None and added.digest in keeper.record.digests
            is_lacking = is_current and added.digest not in replica.link.resident
            return is_lacking and not replica.why_lacking(added.digest)

        while any(map(is_awaited, keeper.replicas)):  # noqa: ASYNC110 - no one event says so
            await asyncio.sleep(TICK_SECONDS)
        return catalog

    async def _on_verifiers(self, call: Callable[[Replica], Awaitable[T]]) -> T:
        def replicas() -> list[Replica]:
            _updatable([replica.link for replica in self._keeper.replicas])
            return self._keeper.replicas

        return await self._on_each(replicas, call, "verifier")

    async def _on_each(
        self,
        workers: Callable[[], Sequence[_Worker]],
        call: Callable[[_Worker], Awaitable[T]],
        role: str,
    ) -> T:
        """Returns the one answer of all the workers that give any. The first refusal ends the rest.

        A worker that is lost is brought up later. If all are, it waits for one, as requests do.
        """
        answers: list[T] = []

        async def ask(worker: _Worker) -> None:
            try:
                answers.append(await call(worker))
            except WorkerError as error:
                logger.warning("a %s was lost during an update: %s", role, error)

        lost_at, num_losses = time.monotonic(), 0
        while True:
            asked = workers()
            try:
                async with asyncio.TaskGroup() as tasks:
                    for worker in asked:
                        tasks.create_task(ask(worker))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            if any(answer != answers[0] for answer in answers):
                raise StartupError(f"the {role}s read different bytes: it is still being written")
            if answers:
                return answers[0]
            if asked:  # the outage starts now, however long they had worked
                lost_at, num_losses = time.monotonic(), num_losses + 1
            if num_losses == _MOST_LOSSES:
                cause = f"every {role} was lost {_MOST_LOSSES} times during this update"
                raise RequestError(grpc.StatusCode.UNAVAILABLE, cause)
            if time.monotonic() - lost_at >= self._config.workers.wait_seconds:
                raise RequestError(grpc.StatusCode.UNAVAILABLE, f"no {role} is connected")
            await asyncio.sleep(10 * TICK_SECONDS)


_Link = TypeVar("_Link", bound=WorkerLink)


def _updatable(links: list[_Link]) -> list[_Link]:
    """Returns the links, or raises if an update could not reach them all."""
    for link in links:
        if link.info and not link.info.allows_updates:
            raise _refusal(f"{link.name} was not started with --allow-updates")
    return links


def _described(span: trace.Span, model: ModelInfo) -> ModelInfo:
    span.set_attribute("seedspec.fingerprint", model.fingerprint)
    return model


def _trace_of(span: trace.Span) -> Metadata:
    return (("traceparent", parent),) if (parent := traceparent_of(span)) else ()


def _aborted(cause: str) -> RequestError:
    message = f"the reply was aborted by {cause}, as its caller asked; send the request again"
    return RequestError(grpc.StatusCode.ABORTED, message)


def _refusal(cause: str) -> RequestError:
    return RequestError(grpc.StatusCode.FAILED_PRECONDITION, f"cannot update: {cause}")
