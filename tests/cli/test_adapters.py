"""The clients' commands, on a server with adapters."""

import json

import pytest
from typer.testing import CliRunner

from seedspec import SeedspecError
from seedspec_cli.app import build_app
from seedspec_cli.batch.jobs import read_jobs
from seedspec_cli.batch.run import run_batch
from tests.policies.support import Shelf, gateway
from tests.support.http import GENERATE, Http
from tests.support.services import Services

APP = build_app()
SAMPLING = {"seed": 3, "max_tokens": 6}


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    return Shelf(tmp_path_factory.mktemp("policies"))


@pytest.fixture(scope="module")
def shared(shelf):
    with Services() as services:
        services.allow_updates(shelf.root)
        yield gateway(services, shelf, services.verifier(shelf.base(0)))


@pytest.fixture
def front(shared, shelf):
    """It has the first base, and the adapters `a` and `b`, whatever the last test left."""
    shared.client.update_weights(shelf.base(0))
    for seed, name in enumerate("ab"):
        shared.client.load_adapter(name, shelf.adapter(seed), replace=True)
    return shared


def invoke(*arguments, **options):
    return CliRunner().invoke(APP, [*map(str, arguments)], **options)


def fingerprints(front):
    return {model.name: model.fingerprint for model in front.client.models()}


def test_generate_and_chat_name_an_adapter(front):
    flags, ours = ["--grpc-port", front.port, "--seed", 3, "--max-tokens", 6], fingerprints(front)
    printed = json.loads(invoke("generate", "Hi", "--json", "--model", "a", *flags).stdout)
    assert printed["text"] == front.client.generate("Hi", model="a", **SAMPLING).text
    said = invoke("chat", "--adapter", "b", *flags, input="Hi\n").stderr
    assert said.startswith("b: /clear")
    assert ours["b"] in said
    for variable, name in [("SEEDSPEC_MODEL", "base"), ("SEEDSPEC_ADAPTER", "a")]:
        assert ours[name] in invoke("generate", "Hi", *flags, env={variable: "a"}).stderr
    for command in (["generate", "Hi"], ["chat"]):
        assert "'c' is not served" in str(invoke(*command, "--model", "c", *flags).exception)


@pytest.fixture
def batch(front, tmp_path):
    """Runs a line for each model. Returns the output's lines."""
    source, output = tmp_path / "in", tmp_path / "out"

    def run(names, line=None, **defaults):
        lines = [{"prompt": "Hi", "model": name, **SAMPLING, **(line or {})} for name in names]
        source.write_text("\n".join(map(json.dumps, lines)))
        run_batch(front.client, read_jobs(source, defaults, None), output, 0, 1)
        return output.read_text().splitlines()

    run.output = output
    return run


def test_each_row_is_of_its_lines_policy_and_resumes_only_on_that(front, shelf, batch):
    names, client = ["a", None, "b", "base"], front.client
    whole = batch(names, model="b")
    for name, row in zip(["a", "b", "b", "base"], map(json.loads, whole), strict=True):
        reply = client.generate("Hi", model=name, **SAMPLING)
        assert (row["fingerprint"], row["choices"][0]["text"]) == (reply.fingerprint, reply.text)
    assert len({json.loads(row)["request"] for row in whole}) == 1  # as the first release had it

    batch.output.write_text("\n".join(whole[:3])[:-9])
    assert batch(names, model="b") == whole
    with pytest.raises(SeedspecError, match="its row 2 has the fingerprint"):
        batch(names)
    client.load_adapter("a", shelf.adapter(1), replace=True)
    with pytest.raises(SeedspecError, match="its row 1 has the fingerprint"):
        batch(names, model="b")


@pytest.mark.parametrize("line", [{}, {"max_tokens": 9999}], ids=["answered", "refused"])
def test_an_update_midway_stops_a_batch(front, shelf, batch, monkeypatch, line):
    client, send, first = front.client, front.client.generate_many, fingerprints(front)["base"]

    def send_after_an_update(prompts, **parameters):
        if parameters["model"]:
            client.update_weights(shelf.base(1))
        return send(prompts, **parameters)

    monkeypatch.setattr(client, "generate_many", send_after_an_update)
    for cause in ("the server changed from .* for 'a'", "its row 1 has the fingerprint"):
        with pytest.raises(SeedspecError, match=cause):
            batch([None, "a"], line=line)
        assert json.loads(batch.output.read_text())["fingerprint"] == first


def test_replay_proves_an_adapters_replies_or_says_which_policy_they_need(
    front, shelf, batch, tmp_path
):
    (row,) = map(json.loads, batch(["a"], return_receipt=True))
    body = {"prompt": "Hi", "model": "a", "return_receipt": True, **SAMPLING}
    response = Http(front.url).post("/v1/completions", **body)
    receipt, path = row["choices"][0]["receipt"], tmp_path / "receipts"
    path.write_text(json.dumps([row, response, receipt, response | {"model": "base"}]))

    def findings():
        printed = invoke("replay", path, "--json", "--grpc-port", front.port).stdout
        return [json.loads(line)["finding"] for line in printed.splitlines()]

    assert findings() == [
        *[""] * 3,
        "the receipt is proved, but the reply around it differs in model",
    ]
    front.client.unload_adapter("a")
    needed = f"the adapter {receipt['fingerprint_parts']['adapter']}, which was served as 'a'"
    assert [needed in it for it in findings()] == [True] * 4
    assert invoke("replay", path, "--grpc-port", front.port).stdout.count(needed) == 4


def test_check_and_bench_aim_at_an_adapter(front, tmp_path):
    output = tmp_path / "report"
    flags = ["--max-tokens", 2, "--output", output]
    assert invoke("check", front.url, "--model", "a", "--only", "cache", *flags).exit_code == 0
    assert json.loads(output.read_text())["servers"][0]["fingerprint"] == fingerprints(front)["a"]

    flags += ["--repeats", 1]
    shown = invoke("bench", f"x={front.url}", "--model", "base", "--model", "a", *flags).stdout
    assert [row["model"] for row in json.loads(output.read_text())["results"]] == ["base", "a"]
    assert "x a" in shown
    assert "'c' is not served" in str(invoke("bench", front.url, "--model", "c").exception)


def test_a_stream_of_token_ids_is_held_to_its_receipt(front, tmp_path):
    sampling = SAMPLING | {"logprobs": 0, "return_receipt": True}
    chunks = Http(front.url).stream(GENERATE, token_ids=[5], model="a", sampling_params=sampling)
    assert len(chunks) > 1
    last, path = chunks[-1], tmp_path / "chunk.json"
    path.write_text(json.dumps(last))
    assert invoke("replay", path, "--grpc-port", front.port).exit_code == 0
    last["choices"][0]["token_ids"][-1] += 1
    path.write_text(json.dumps(last))
    assert "token_ids" in invoke("replay", path, "--grpc-port", front.port).output
