"""The gateway's Prometheus metrics. docs/observability.md lists them."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gateway.links import WorkerLink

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
        self._judged = counter(
            "drafts_judged", "Those whose earlier tokens were accepted.", "position"
        )
        self._accepted = counter("drafts_accepted", "Of those, the accepted.", "position")
        self.batch_size = Histogram(
            "seedspec_batch_size",
            "Sequences in a verifier's round.",
            buckets=[2**power for power in range(10)],
            registry=registry,
        )
        self.queue_depth = Gauge("seedspec_queue_depth", "Replies yet to run.", registry=registry)

    def note_draft(self, num_drafted: int, num_accepted: int) -> None:
        for index in range(min(num_accepted + 1, num_drafted)):
            self._judged.labels(index + 1).inc()
            self._accepted.labels(index + 1).inc(index < num_accepted)

    def watch_workers(self, links: Callable[[], Iterable[WorkerLink]]) -> None:
        self.registry.register(_Workers(links))


class _Workers(Collector):
    """By what each last reported, for all of its gateways."""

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
