"""The OTEL_* variables that choose exporters and propagators, read as the specification says:
case does not matter, empty means unset, and an unknown value is warned of and ignored.
"""

import logging
import os
from collections.abc import Collection
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from opentelemetry.propagators.composite import CompositePropagator
from opentelemetry.propagators.textmap import TextMapPropagator

logger = logging.getLogger(__name__)

_OTLP_EXPORTERS = {"grpc": "otlp_proto_grpc", "http/protobuf": "otlp_proto_http"}  # by protocol


@cache
def configured_propagator() -> TextMapPropagator:
    """Returns the installed propagators that OTEL_PROPAGATORS names, or else `tracecontext`."""
    installed = entry_points(group="opentelemetry_propagator")
    names = _choices("OTEL_PROPAGATORS", {"none", *installed.names}) or ["tracecontext"]
    return CompositePropagator([installed[name].load()() for name in names if name != "none"])


def configured_exporters() -> list[EntryPoint]:
    """Returns the installed exporters that OTEL_TRACES_EXPORTER names, or else OTLP's if it has an
    endpoint.
    """
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    installed = entry_points(group="opentelemetry_traces_exporter")
    names = _choices("OTEL_TRACES_EXPORTER", {"none", "otlp", *installed.names})
    names = names or ["otlp" if otlp_endpoint() else "none"]
    return [installed[_otlp_exporter() if it == "otlp" else it] for it in names if it != "none"]


def otlp_endpoint() -> str | None:
    return next(filter(None, map(os.environ.get, _otlp_variables("ENDPOINT"))), None)


def _otlp_exporter() -> str:
    for variable in _otlp_variables("PROTOCOL"):
        if protocols := _choices(variable, _OTLP_EXPORTERS):
            return _OTLP_EXPORTERS[protocols[0]]
    return _OTLP_EXPORTERS["grpc"]


def _otlp_variables(setting: str) -> tuple[str, str]:
    """Returns the two variables that hold a setting. The first takes precedence."""
    return f"OTEL_EXPORTER_OTLP_TRACES_{setting}", f"OTEL_EXPORTER_OTLP_{setting}"


def _choices(variable: str, known: Collection[str]) -> list[str]:
    """Returns the known values in a variable's comma-separated list, each once."""
    listed = dict.fromkeys(it.strip().lower() for it in os.environ.get(variable, "").split(","))
    for name in listed:
        if name and name not in known:
            logger.warning(
                "ignoring %r in %s, which takes %s", name, variable, ", ".join(sorted(known))
            )
    return [name for name in listed if name in known]
