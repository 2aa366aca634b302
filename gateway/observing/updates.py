"""An update's span, its timing and its log line."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from opentelemetry import trace

from gateway.observing.metrics import Metrics
from seedspec.errors import RequestError
from seedspec.transport.tracing import context_of, log_fields, tracer

logger = logging.getLogger(__name__)


@contextmanager
def watching_update(
    kind: str, headers: Mapping[str, str], metrics: Metrics
) -> Iterator[trace.Span]:
    """Lasts as long as the update. As with a request, a failure is recorded by its status alone."""
    started_at, error_type = time.monotonic(), "CANCELLED"
    span = tracer.start_span(kind, context_of(headers), trace.SpanKind.SERVER)
    try:
        yield span
        error_type = ""
    except Exception as error:
        error_type = error.code.name if isinstance(error, RequestError) else "INTERNAL"
        raise
    finally:
        seconds = time.monotonic() - started_at
        metrics.update_duration.labels(kind, error_type).observe(seconds)
        if error_type:
            span.set_attribute("error.type", error_type)
            span.set_status(trace.StatusCode.ERROR)
        span.end()
        fields = {"status": error_type or "OK", "seconds": round(seconds, 3), **log_fields(span)}
        logger.info("%s", kind, extra={"fields": fields})
