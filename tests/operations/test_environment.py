"""What the surroundings set: OTEL_* variables, proxies, and the pickling of errors."""

import json
import multiprocessing
import os
import pickle
import socket
from unittest import mock

import grpc
import pytest
from opentelemetry import trace

from gateway.fleet.links import WorkerError
from seedspec import Client, InvalidRequestError, RequestError
from seedspec.errors import StartupError, UnknownModelError
from seedspec.transport import rpc, tracing
from seedspec_cli.health import health
from seedspec_cli.openai_server import BusyError
from seedspec_cli.openai_server import Server as OpenAiServer
from tests.operations.test_compose import CALLER, TRACE, Collector
from tests.support.processes import Server


@pytest.fixture
def environment():
    """os.environ, with no OTEL_* or proxy variable. It is put back afterwards."""
    kept = {k: v for k, v in os.environ.items() if "OTEL_" not in k and "_proxy" not in k.lower()}
    with mock.patch.dict(os.environ, kept, clear=True):
        yield os.environ


@pytest.fixture
def dead_proxy(environment):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        environment.update(http_proxy=url, https_proxy=url)
        yield


@pytest.fixture
def collector(environment):
    started = Collector()
    environment["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{started.port}"
    yield started
    started.server.stop(None)


def export_a_span():
    """Returns the names of the exporters. It leaves this process's own tracing off."""
    with mock.patch.object(trace, "set_tracer_provider") as setter, tracing.exporting("test"):
        if not setter.called:
            return []
        (provider,) = setter.call_args.args
        provider.get_tracer("test").start_span("a span").end()
        provider.force_flush()
        processors = provider._active_span_processor._span_processors
        return [type(it.span_exporter._exporter).__name__ for it in processors]


OTLP, CONSOLE = "OTLPSpanExporter", "ConsoleSpanExporter"


@pytest.mark.parametrize(
    ("settings", "exporters", "warning"),
    [
        ({"TRACES_EXPORTER": "console"}, [CONSOLE], None),
        ({"TRACES_EXPORTER": "OTLP, console,otlp"}, [OTLP, CONSOLE], None),
        ({"TRACES_EXPORTER": "None"}, [], None),
        ({"TRACES_EXPORTER": "zipkin,console"}, [CONSOLE], "'zipkin' in OTEL_TRACES_EXPORTER"),
        ({"TRACES_EXPORTER": "zipkin"}, [OTLP], "'zipkin' in OTEL_TRACES_EXPORTER"),
        ({"EXPORTER_OTLP_PROTOCOL": "http/json"}, [OTLP], "'http/json' in OTEL_EXPORTER_OTLP_PRO"),
        ({"BSP_MAX_QUEUE_SIZE": "0"}, [], "tracing is off"),
    ],
)
def test_exporters(environment, collector, caplog, settings, exporters, warning):
    environment.update({f"OTEL_{name}": value for name, value in settings.items()})
    assert export_a_span() == exporters
    assert len(collector.spans) == exporters.count(OTLP)
    assert warning in caplog.text if warning else not caplog.text


def test_a_gateway_follows_its_propagators_and_prints_its_spans(services, target, capfd):
    env = {"OTEL_PROPAGATORS": "b3,Baggage", "OTEL_TRACES_EXPORTER": "console"}
    flags = ["--model", target, "--verifier", services.verifier(target).address]
    with (
        Server("gateway", *flags, "--grpc-port=0", "--http-port=0", env=env) as server,
        Client(server.address) as client,
        trace.use_span(trace.get_current_span(context_from_a_caller())),
    ):
        client.generate("Hello", max_tokens=1)
    assert "ignoring 'b3' in OTEL_PROPAGATORS" in server.log
    assert "trace_id=" in server.log
    assert TRACE not in server.log  # tracecontext is not among them
    assert json.dumps(f"text_completion {target}") in capfd.readouterr().out


def context_from_a_caller():
    return tracing.context_of({"traceparent": f"00-{TRACE}-{CALLER}-01"})


def test_the_client_sends_its_callers_trace(speculative, caplog):
    caplog.set_level("INFO", "gateway")
    with trace.use_span(trace.get_current_span(context_from_a_caller())):
        speculative.generate("Hello", max_tokens=1)
    assert TRACE in [getattr(it, "fields", {}).get("trace_id") for it in caplog.records]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_loopback_is_not_proxied(front, target, dead_proxy, host):
    address = f"{host}:{front.port}"
    health(address)
    with Client(f"dns:///{address}") as client:
        assert client.model().name == target
    assert OpenAiServer(front.url.replace("127.0.0.1", host)).model == target


def test_a_collector_on_loopback_is_not_proxied(collector, dead_proxy, environment):
    environment["OTEL_EXPORTER_OTLP_TIMEOUT"] = "2"
    export_a_span()
    assert len(collector.spans) == 1


def test_which_addresses_are_local():
    local = ["[::1]:1", "ipv4:127.9.9.9:1", "0.0.0.0:1", "http://LOCALHOST/v1", "[::ffff:7f00:1]:1"]
    others = ["127.example.com:1", "localhost.example.com", "https://10.0.0.1/localhost", "[:1"]
    assert [it for it in local + others if rpc.is_local(it)] == local


@pytest.mark.parametrize(
    "error",
    [
        StartupError("no"),
        RequestError(grpc.StatusCode.UNAVAILABLE, "no"),
        InvalidRequestError("n", "no"),
        UnknownModelError("a", "b"),
        WorkerError(grpc.StatusCode.INTERNAL, "no"),
        BusyError("no", 429, "3"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_survives_pickling(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_a_refusal_in_a_pool_reaches_the_parent(front):
    # The child imports only seedspec, and not this module.
    call = f"__import__('seedspec').Client({front.address!r}).generate('a', top_p=7)"
    pool = multiprocessing.get_context("spawn").Pool(1)
    with pool, pytest.raises(InvalidRequestError) as error:
        pool.apply_async(eval, [call]).get(30)
    assert (error.value.field, error.value.code) == ("top_p", grpc.StatusCode.INVALID_ARGUMENT)
