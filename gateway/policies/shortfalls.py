"""Why verifiers can't run a policy, in words for /ready and for its requests."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gateway.policies.replica import Replica
from seedspec.workers.policies import Source

_MOST_NAMED = 4


class Shortfall(NamedTuple):
    cause: str
    is_final: bool  # no verifier is still trying


def shortfall(replicas: Sequence[Replica], needed: Mapping[str, Source]) -> Shortfall | None:
    """Returns why none of the replicas has all of the sources, which are keyed by their titles.

    It returns None if one has, or if there are no replicas.
    """
    lacks = [next(lacks_of(replica, needed), None) for replica in replicas]
    found = [lack for lack in lacks if lack]
    if not found or len(found) < len(lacks):
        return None
    causes = "; ".join(lack.cause for lack in found[:_MOST_NAMED])
    return Shortfall(causes, all(lack.is_final for lack in found))


def lacks_of(replica: Replica, needed: Mapping[str, Source]) -> Iterator[Shortfall]:
    for title, source in needed.items():
        if source.digest not in replica.link.resident:
            if cause := replica.why_lacking(source.digest):
                yield Shortfall(f"{replica.link.name} is missing {title}: {cause}", True)
            else:
                yield Shortfall(f"{replica.link.name} is loading {title}", False)


def titled(base: Source, adapters: Mapping[str, Source]) -> dict[str, Source]:
    origin = f"from {base.path!r}" if base.path else "that were served at the start"
    weights = f"the weights {base.fingerprint_parts.get('weights')} {origin}"
    return {weights: base} | {f"the adapter {name!r}": it for name, it in adapters.items()}
