"""The bases and adapters that a worker has loaded."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from seedspec.workers.messages import Refusal, RefusalReason
from seedspec.workers.policies import PolicyId, Source
from seedspec_engine.backends.interface import Backend, Platform
from seedspec_engine.policies.peft import PeftAdapter
from seedspec_engine.policies.peft_copies import Copy, problem_with_copies


@dataclass(frozen=True, eq=False)
class Base:
    source: Source
    backend: Backend
    num_bytes: int
    tables: Mapping[str, str]  # its `table_digests`
    texts: Mapping[str, str] = field(default_factory=dict, repr=False)  # of an update's files


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    loaded: Any  # by the platform
    copies: Sequence[Copy]
    num_bytes: int

    @staticmethod
    def on(platform: Platform, adapter: PeftAdapter) -> "LoadedAdapter":
        return LoadedAdapter(platform.load_adapter(adapter), adapter.copies, adapter.num_bytes)


@dataclass(frozen=True, slots=True)
class LoadedPolicy:
    """What runs one sequence. It keeps its base and its adapter in memory."""

    id: PolicyId
    backend: Backend
    adapter: Any = None


class Residents:
    """Holds bases and adapters by digest. Rounds look them up while other threads change them."""

    def __init__(self, base: Base) -> None:
        self.bases = {base.source.digest: base}
        self.adapters: dict[str, LoadedAdapter] = {}
        self.default = base.source.digest  # for a sequence that names no base. Empty refuses it.

    @property
    def digests(self) -> set[str]:
        return {*self.bases.copy(), *self.adapters.copy()}

    @property
    def num_bytes(self) -> int:
        bases, adapters = self.bases.copy().values(), self.adapters.copy().values()
        return sum(it.num_bytes for it in bases) + sum(it.num_bytes for it in adapters)

    def remove(self, digests: Iterable[str]) -> list[Base]:
        """Removes bases and adapters, so that no sequence starts on one. Returns the bases."""
        removed = []
        for digest in digests:
            self.adapters.pop(digest, None)
            if base := self.bases.pop(digest, None):
                removed.append(base)
        return removed

    def find(self, asked: PolicyId) -> LoadedPolicy | Refusal:
        if not (digest := asked.base or self.default):
            cause = "the weights have been updated, which this gateway's release cannot follow"
            return Refusal(RefusalReason.FAILED, cause)
        base, adapter = self.bases.get(digest), self.adapters.get(asked.adapter)
        if base is None or (asked.adapter and adapter is None):
            return Refusal(RefusalReason.NOT_READY, "its policy is not loaded")
        if adapter and (problem := problem_with_copies(adapter.copies, base.tables)):
            return Refusal(RefusalReason.FAILED, f"its adapter {problem}")
        loaded = adapter.loaded if adapter else None
        return LoadedPolicy(PolicyId(digest, asked.adapter), base.backend, loaded)
