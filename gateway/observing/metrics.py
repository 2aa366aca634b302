"""The gateway's Prometheus metrics. docs/observability.md lists them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from gateway.fleet.links import WorkerLink
from seedspec.workers.policies import Policies

_GEN_AI = ["gen_ai_operation_name", "gen_ai_provider_name", "gen_ai_request_model"]
_SECONDS = [0.01 * 2**power for power in range(17)]
_TOKEN_SECONDS = [0.001 * 2**power for power in range(13)]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        disable_created_metrics()  # type: ignore[no-untyped-call]
        ProcessCollector(registry=registry)

        def timing(name: str, text: str, buckets: list[float], *labels: str) -> Histogram:
            full_name = f"gen_ai_server_{name}_seconds"
            return Histogram(
                full_name, text, [*_GEN_AI, *labels], buckets=buckets, registry=registry
            )

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"seedspec_{name}", text, labels, registry=registry)

        self.duration = timing("request_duration", "From arrival to end.", _SECONDS, "error_type")
        self.first_token = timing("time_to_first_token", "For each reply.", _SECONDS)
        self.per_token = timing("time_per_output_token", "After a reply's first.", _TOKEN_SECONDS)
        self.tokens = counter("tokens", "In finished replies and their prompts.", "kind")
        self.preemptions = counter("preemptions", "Sequences that gave up their KV pages.")
        self.failovers = counter("failovers", "Running sequences that left a verifier.")
        self._drafts = _Drafts()
        registry.register(self._drafts)
        self.batch_size = Histogram(
            "seedspec_batch_size",
            "Sequences in a verifier's round.",
            buckets=[2**power for power in range(10)],
            registry=registry,
        )
        self.queue_depth = Gauge("seedspec_queue_depth", "Replies yet to run.", registry=registry)
        self.update_duration = Histogram(
            "seedspec_update_duration_seconds",
            "Updates, pauses and resets, from their start to their end.",
            ["kind", "error_type"],
            buckets=_SECONDS,
            registry=registry,
        )

    def note_draft(self, num_drafted: int, num_accepted: int) -> None:
        self._drafts.outcomes[min(num_accepted + 1, num_drafted), num_accepted] += 1

    def watch_workers(self, links: Callable[[], Iterable[WorkerLink]]) -> None:
        self.registry.register(_Workers(links))

    def watch_policies(
        self, record: Callable[[], Policies | None], is_paused: Callable[[], bool]
    ) -> None:
        def gauge(name: str, text: str, read: Callable[[], float]) -> None:
            Gauge(f"seedspec_{name}", text, registry=self.registry).set_function(read)

        gauge("paused", "1 while it is paused.", is_paused)
        gauge("adapters", "That have a name.", lambda: len(it.adapters) if (it := record()) else 0)
        gauge(
            "policies_timestamp_seconds",
            "When the current policies were made, or 0 if no update has made them.",
            lambda: it.version / 1e9 if (it := record()) else 0,
        )


class _Drafts(Collector):
    """Drafted tokens by position. A round only counts each draft's outcome, which costs less."""

    def __init__(self) -> None:
        # By how many of a draft's tokens were judged, and how many accepted.
        self.outcomes: defaultdict[tuple[int, int], int] = defaultdict(int)

    def collect(self) -> Iterator[CounterMetricFamily]:
        outcomes = list(self.outcomes.items())
        longest = max((judged for (judged, _), _ in outcomes), default=0)
        kinds = {
            "judged": "Those whose earlier tokens were accepted.",
            "accepted": "Of those, the accepted.",
        }
        for kind, (name, text) in enumerate(kinds.items()):
            family = CounterMetricFamily(f"seedspec_drafts_{name}", text, labels=["position"])
            for position in range(1, longest + 1):
                total = sum(count for counts, count in outcomes if counts[kind] >= position)
                family.add_metric([str(position)], total)
            yield family


class _Workers(Collector):
    """Collects the workers' metrics from what each last reported, for all of its gateways."""

    def __init__(self, links: Callable[[], Iterable[WorkerLink]]) -> None:
        self._links = links

    def collect(self) -> Iterator[GaugeMetricFamily]:
        up, sequences, used, pages = families = [
            GaugeMetricFamily(f"seedspec_worker_{name}", text, labels=["role", "worker"])
            for name, text in [
                ("up", "1 while it answers."),
                ("sequences", "Sequences that it holds."),
                ("kv_pages_used", "KV pages that sequences hold."),
                ("kv_pages", "KV pages in its pool."),
            ]
        ]
        for link in self._links():
            labels = [link.role, link.target.address]
            up.add_metric(labels, link.info is not None)
            if link.info:
                sequences.add_metric(labels, link.num_sequences)
                used.add_metric(labels, link.info.num_pages - link.free_pages)
                pages.add_metric(labels, link.info.num_pages)
        yield from families
