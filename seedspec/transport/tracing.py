"""OpenTelemetry set-up. The standard OTEL_* variables configure it, and without them it is off."""

import logging
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.propagators.textmap import TextMapPropagator
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from seedspec.errors import one_line
from seedspec.transport import otel_settings
from seedspec.transport.rpc import host_of, is_local

logger = logging.getLogger(__name__)

tracer = trace.get_tracer("seedspec")

_FLUSH_SECONDS = 2.0
_TRACE_CONTEXT = TraceContextTextMapPropagator()  # what a gateway and its workers always use
_incoming: TextMapPropagator = _TRACE_CONTEXT


def use_configured_propagators() -> None:
    """Makes `context_of` follow OTEL_PROPAGATORS. A gateway calls it before it imports FastAPI."""
    global _incoming
    _incoming = otel_settings.configured_propagator()
    # FastAPI imports a module that reads the variable again, and raises for a name that it lacks.
    os.environ.pop("OTEL_PROPAGATORS", None)
    logging.getLogger("opentelemetry.baggage").setLevel(logging.ERROR)  # it quotes clients' text


def context_of(headers: Mapping[str, str]) -> Context:
    """Returns the context that a request's headers carry. A malformed one counts as absent."""
    return _incoming.extract(headers, Context())


def traceparent_of(span: trace.Span) -> str:
    """Returns a span's `traceparent`, which is empty unless the span is sampled."""
    headers: dict[str, str] = {}
    if span.is_recording():
        _TRACE_CONTEXT.inject(headers, trace.set_span_in_context(span))
    return headers.get("traceparent", "")


def log_fields(span: trace.Span) -> dict[str, str]:
    context = span.get_span_context()
    return {"trace_id": f"{context.trace_id:032x}"} if context.is_valid else {}


@contextmanager
def exporting(service: str) -> Iterator[None]:
    """Spans leave on a thread of their own, from a bounded queue: a dead collector holds up no
    request, and the process's end by at most two seconds.
    """
    try:
        provider = _provider(service)
    except Exception as error:  # the SDK raises for some malformed settings, and warns of others
        logger.warning("tracing is off, since an OTEL_ variable is wrong: %s", one_line(error))
        provider = None
    if provider is None:
        yield
        return
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        flushing = threading.Thread(target=provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def _provider(service: str) -> TracerProvider | None:
    if not (exporters := otel_settings.configured_exporters()):
        return None
    if is_local(endpoint := otel_settings.otlp_endpoint() or "localhost"):
        # The one setting that the exporters of both protocols heed.
        listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        if listed != "*":
            os.environ["no_proxy"] = ",".join(filter(None, [listed, host_of(endpoint)]))
    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": f"seedspec-{service}"}))
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(_Quiet(exporter.load()())))
    return provider


class _Quiet(SpanExporter):
    """Logs an outage once, where the SDK would log each retry and each span that it drops."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter
        self._last = SpanExportResult.SUCCESS
        for noisy in ("opentelemetry.exporter", "opentelemetry.sdk._shared_internal"):
            logging.getLogger(noisy).setLevel(logging.CRITICAL)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        before, self._last = self._last, self._exporter.export(spans)
        if before is SpanExportResult.SUCCESS and self._last is not before:
            logger.warning("the trace collector takes no spans; they are dropped until it does")
        return self._last

    def shutdown(self) -> None:
        self._exporter.shutdown()
