"""OpenTelemetry set-up. The standard OTEL_* variables configure it, and without them it is off."""

import logging
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from seedspec.errors import StartupError

logger = logging.getLogger(__name__)

tracer = trace.get_tracer("seedspec")

_PROPAGATOR = TraceContextTextMapPropagator()
_FLUSH_SECONDS = 2.0


def context_of(headers: Mapping[str, str]) -> Context:
    """Returns the context in `traceparent` and `tracestate`. A malformed one counts as absent."""
    return _PROPAGATOR.extract(headers, Context())


def traceparent_of(span: trace.Span) -> str:
    """Returns a span's `traceparent`, which is empty unless the span is sampled."""
    headers: dict[str, str] = {}
    if span.is_recording():
        _PROPAGATOR.inject(headers, trace.set_span_in_context(span))
    return headers.get("traceparent", "")


def log_fields(span: trace.Span) -> dict[str, str]:
    context = span.get_span_context()
    return {"trace_id": f"{context.trace_id:032x}"} if context.is_valid else {}


@contextmanager
def exporting(service: str) -> Iterator[None]:
    """Spans leave on a thread of their own, from a bounded queue: a dead collector holds up no
    request, and the process's end by at most two seconds.
    """
    if (exporter := _exporter()) is None:
        yield
        return
    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": f"seedspec-{service}"}))
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_Quiet(exporter)))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        flushing = threading.Thread(target=provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def _otlp_setting(name: str) -> str | None:
    variables = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    return next(filter(None, map(os.environ.get, variables)), None)


def _exporter() -> SpanExporter | None:
    kind = os.environ.get("OTEL_TRACES_EXPORTER") or (
        "otlp" if _otlp_setting("ENDPOINT") else "none"
    )
    if kind == "none" or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    if kind != "otlp":
        raise StartupError(f"OTEL_TRACES_EXPORTER is {kind!r}, not otlp or none")
    match _otlp_setting("PROTOCOL") or "grpc":
        case "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

            return over_grpc.OTLPSpanExporter()
        case "http/protobuf":
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

            return over_http.OTLPSpanExporter()
        case other:
            raise StartupError(
                f"OTEL_EXPORTER_OTLP_PROTOCOL is {other!r}, not grpc or http/protobuf"
            )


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
