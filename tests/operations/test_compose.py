"""The three services as local processes, from docker-compose.yml's own commands and environment,
and the traces that they send. Only hosts, ports and the volume's folder are changed.
"""

import json
import re
import socket
import urllib.request
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest
import yaml
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from deploy.requirements import ENGINE_ONLY
from seedspec import Client
from tests.support.processes import Server, seedspec
from tests.support.services import ask, bits, wait_until

COMPOSE = yaml.safe_load((Path(__file__).parents[2] / "docker-compose.yml").read_text())["services"]
TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []  # each with its service's name
        self.server = grpc.server(ThreadPoolExecutor(2))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self.server)
        self.port = self.server.add_insecure_port("127.0.0.1:0")
        self.server.start()

    def Export(self, request, context):
        for group in request.resource_spans:
            service = attributes(group.resource)["service.name"]
            self.spans += [(service, span) for scope in group.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


def attributes(owner):
    return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in owner.attributes}


class Composed(ExitStack):
    def start(self, shell, blocker):
        self.collector = Collector()
        self.callback(self.collector.server.stop, None)
        with ExitStack() as held:
            free = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(4)]
            ports = [each.getsockname()[1] for each in free]
        self._ports = dict(zip([50051, 50052, 50053, 8000], ports, strict=True))
        self._ports[4317], self._shell, self.servers = self.collector.port, shell, {}
        for name in ("verifier", "draft", "gateway"):
            service = COMPOSE[name]
            env = {
                key: self.local(value) if value else shell[key]
                for key, value in service["environment"].items()
                if value or key in shell
            }
            env["OTEL_BSP_SCHEDULE_DELAY"] = "50"
            if name == "gateway":
                env["PYTHONPATH"] = str(blocker)
            command = map(self.local, service["command"])
            self.servers[name] = self.enter_context(Server(*command, env=env, wait=False))
        self.gateway = [server.wait() for server in self.servers.values()][-1]

    def local(self, text):
        text = re.sub(
            r"\b(verifier|draft|jaeger|localhost):|0\.0\.0\.0",
            lambda m: "127.0.0.1" + ":" * bool(m[1]),
            text,
        )
        text = re.sub(r"\b(5005\d|8000|4317)\b", lambda m: str(self._ports[int(m[1])]), text)
        text = text.replace(":+/updates}", f":+{self._shell['UPDATES_FOLDER']}}}")
        text = re.sub(r"\$\{(\w+):\+(.*?)\}", lambda m: m[2] * (m[1] in self._shell), text)
        return re.sub(r"\$\{(\w+):-(.*?)\}", lambda m: self._shell.get(m[1], m[2]), text)

    def complete(self, traceparent):
        body = {"prompt": "a secret " * 40, "seed": 7, "temperature": 0.5, "max_tokens": 40}
        headers = {"traceparent": traceparent, "authorization": "Bearer sesame"}
        request = urllib.request.Request(
            f"{self.gateway.url}/v1/completions", json.dumps(body).encode(), headers
        )
        with urllib.request.urlopen(request) as response:
            return json.load(response)


@pytest.fixture(scope="module")
def composed(target, draft, tmp_path_factory):
    """The gateway can import nothing that its image lacks."""
    blocker = tmp_path_factory.mktemp("blocker")
    for name in ENGINE_ONLY:
        (blocker / f"{name}.py").write_text("raise ImportError('it is not in the image')")
    shell = {
        "SEEDSPEC_MODEL": target,
        "SEEDSPEC_DRAFT": draft,
        "SEEDSPEC_API_KEY": "sesame",
        "SEEDSPEC_NUM_DRAFT_TOKENS": "3",
        "SEEDSPEC_ADMIN_KEY": "sesame-admin",
        "UPDATES_FOLDER": str(Path(target).parent),
    }
    with Composed() as started:
        started.start(shell, blocker)
        with Client(started.gateway.address, api_key="sesame") as started.client:
            wait_until(
                lambda: started.client.generate([5], max_tokens=9).usage.accepted_draft_tokens
            )
            yield started


def test_only_the_fronts_and_the_two_consoles_are_published_and_on_loopback():
    published = [port for service in COMPOSE.values() for port in service.get("ports", [])]
    assert sorted(published) == [f"127.0.0.1:{port}:{port}" for port in (16686, 50051, 8000, 9090)]


def test_it_serves_and_its_health_checks_pass(composed, plain):
    request = ask("Hello", seed=1, max_tokens=30, regex="[a-z ]+")
    assert bits(request.send(composed.client)) == bits(request.send(plain))
    for name in composed.servers:
        kind, program, *arguments = map(composed.local, COMPOSE[name]["healthcheck"]["test"])
        assert (kind, program, seedspec(*arguments).returncode) == ("CMD", "seedspec", 0)
    assert seedspec("health", f"127.0.0.1:{composed.collector.port}").returncode == 1


def test_one_trace_continues_the_callers_through_all_three_services(composed):
    unsampled = "1" * 32
    composed.complete(f"00-{unsampled}-{CALLER}-00")
    usage = composed.complete(f"00-{TRACE}-{CALLER}-01")["usage"]
    counts = usage["completion_tokens_details"]
    accepted = counts["accepted_prediction_tokens"]
    drafted = accepted + counts["rejected_prediction_tokens"]
    named = defaultdict(list)

    def total(name, what):
        return sum(attributes(span).get(f"seedspec.tokens.{what}", 0) for span in named[name])

    def has_arrived():
        named.clear()
        for service, span in list(composed.collector.spans):
            if span.trace_id.hex() == TRACE:
                named[f"{service} {span.name.split()[0]}"].append(span)
        return (
            named["seedspec-gateway text_completion"]
            and total("seedspec-draft draft", "drafted") == drafted
            and total("seedspec-verifier verify", "drafted") == drafted
        )

    wait_until(has_arrived)
    (root,), (queue,), (prefill,), (decode,) = (
        named[f"seedspec-gateway {name}"]
        for name in ("text_completion", "queue", "prefill", "decode")
    )
    assert len(named) == 6
    assert root.parent_span_id.hex() == CALLER
    assert {span.parent_span_id for span in (queue, prefill, decode)} == {root.span_id}
    assert queue.end_time_unix_nano <= prefill.start_time_unix_nano <= decode.start_time_unix_nano
    expected = {
        "gen_ai.request.seed": 7,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.max_tokens": 40,
        "gen_ai.usage.input_tokens": usage["prompt_tokens"],
        "gen_ai.usage.output_tokens": 40,
        "seedspec.tokens.drafted": drafted,
        "seedspec.tokens.accepted": accepted,
    }
    assert {name: attributes(root)[name] for name in expected} == expected
    assert total("seedspec-verifier verify", "accepted") == accepted > 0

    by_id = {span.span_id: span for _, span in composed.collector.spans}
    for name, phases in [("verifier verify", [prefill, decode]), ("draft draft", [decode])]:
        spans = named[f"seedspec-{name}"]
        assert {span.parent_span_id for span in spans} == {phase.span_id for phase in phases}
        assert {by_id[span.links[0].span_id].name for span in spans} == {f"{spans[0].name} batch"}
    assert unsampled not in {span.trace_id.hex() for span in by_id.values()}

    events = [json.loads(line) for line in composed.gateway.log.splitlines()]
    assert [it["status"] for it in events if it.get("trace_id") in (TRACE, unsampled)] == ["OK"] * 2
    said = [*(server.log for server in composed.servers.values()), *map(str, by_id.values())]
    assert not any("secret" in each or "sesame" in each for each in said)


def test_an_update_from_the_volume_is_one_trace(composed, target):
    assert all("updates}:/updates:ro" in COMPOSE[it]["volumes"][1] for it in composed.servers)
    caller = trace.SpanContext(int("2" * 32, 16), 1, False, trace.TraceFlags(1))
    with (
        Client(composed.gateway.address, admin_key="sesame-admin") as client,
        trace.use_span(trace.NonRecordingSpan(caller)),
    ):
        model = client.update_weights(Path(target).name)

    def spans():
        traced = [it for it in list(composed.collector.spans) if it[1].trace_id.hex() == "2" * 32]
        return {f"{service} {span.name}": span for service, span in traced}

    wait_until(lambda: len(spans()) == 2)
    update, load = (
        spans()["seedspec-gateway update_weights"],
        spans()["seedspec-verifier load_base"],
    )
    assert load.parent_span_id == update.span_id
    assert attributes(update) == {"seedspec.fingerprint": model.fingerprint}


def test_a_dead_collector_fails_no_request_and_holds_up_no_exit(composed, plain):
    """It ends the services, so it is the last."""
    composed.collector.server.stop(None)
    request = ask("Hello", seed=2, max_tokens=300)
    assert bits(request.send(composed.client)) == bits(request.send(plain))
    for server in reversed(composed.servers.values()):
        server.process.terminate()
        assert server.ended() == 0
        assert all(json.loads(line)["level"] != "ERROR" for line in server.log.splitlines())
