"""The client commands, against servers that take thinking apart or derive their seeds."""

import copy
import json
import operator
import sys
from contextlib import closing
from dataclasses import replace
from functools import reduce
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from gateway.config import ReplySettings
from seedspec import Chat, SeedspecError
from seedspec_cli.app import build_app
from seedspec_cli.bench.timing import _has_token
from seedspec_cli.check.checks import Trial, run_check
from seedspec_cli.check.replies import read_reply
from seedspec_cli.check.subject import Route, Settings, Subject
from seedspec_cli.display import print_stream
from seedspec_cli.openai_server import Server
from tests.support import models, thinking
from tests.support.http import CHAT, COMPLETIONS, Http
from tests.support.services import Services
from tests.support.tools import CLOCK

APP = build_app()
HI = [{"role": "user", "content": "Hi"}]
BUDGET = {"thinking_token_budget": 5, "max_tokens": 16, "seed": 3}
FLAGS = ["--thinking-token-budget", 5, "--max-tokens", 16, "--seed", 3]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """A random model whose prompts end within its thinking, so that it thinks up to its budget."""
    folder, template = tmp_path_factory.mktemp("thinker"), thinking.template(opens=True)
    model = models.save(models.without_eos(models.llama()), folder, template=template)
    scoped = {"replies": ReplySettings(parses_reasoning=True, seed_scope="prompt")}
    with Services() as services:
        verifier = services.verifier(model)
        settings = {"plain": None, "parsed": thinking.PARSED, "scoped": scoped}
        yield SimpleNamespace(
            **{
                name: services.gateway(model, verifier, http=True, settings=it)
                for name, it in settings.items()
            }
        )


def run(server, *arguments, stdin=None):
    words = map(str, [*arguments, "--grpc-port", server.port])
    return CliRunner().invoke(APP, list(words), stdin)


def shown(text):
    return text.replace("\r\n", "\n") + "\n"  # as the runner gives it


def test_generate_keeps_the_thinking_off_standard_output(servers):
    reply = servers.parsed.client.generate(HI, **BUDGET)
    assert reply.reasoning_content
    assert reply.text
    result = run(servers.parsed, "generate", "--chat", "Hi", *FLAGS)
    assert result.stdout == shown(reply.text)
    assert f"{reply.usage.reasoning_tokens} of them thinking" in result.stderr

    printed = json.loads(run(servers.parsed, "generate", "--chat", "Hi", "--json", *FLAGS).stdout)
    assert printed["reasoning_content"] == reply.reasoning_content
    assert printed["usage"]["reasoning_tokens"] == reply.usage.reasoning_tokens
    off = run(
        servers.parsed, "generate", "--chat", "Hi", "--json", "--reasoning-effort=none", *FLAGS
    )
    assert not {"reasoning_content", "reasoning_tokens"} & {
        *(printed := json.loads(off.stdout)),
        *printed["usage"],
    }
    refused = run(servers.parsed, "generate", "Hi", "--reasoning-effort", "low")
    assert "add --chat" in str(refused.exception)


def test_a_terminal_gets_the_thinking_dimmed_and_harmless(servers, capsys, monkeypatch):
    reply = servers.parsed.client.generate(HI, **BUDGET)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    print_stream([replace(reply, reasoning_content="a\x1b[2J", text="b")])
    assert capsys.readouterr() == ("b\n", "\x1b[2ma\\x1b[2J\x1b[0m\n")


def test_chat_keeps_the_thinking_in_the_conversation(servers):
    client, asked = servers.parsed.client, {**BUDGET, "seed_scope": "prompt"}
    first = client.generate(HI, **asked)
    turn = {"role": "assistant", "content": first.text}
    second, forgetful = (
        client.generate(Chat([*HI, it, *HI]), **asked)
        for it in ({**turn, "reasoning_content": first.reasoning_content}, turn)
    )
    result = run(servers.parsed, "chat", "--seed-scope", "prompt", *FLAGS, stdin="Hi\nHi\n")
    assert result.stdout == shown(first.text) + shown(second.text)
    assert second.text != forgetful.text


@pytest.fixture
def batch(tmp_path):
    """Runs the lines on top of the stored rows, and gives the output's lines."""

    def go(server, lines, *flags, stored=()):
        source, output = tmp_path / "in", tmp_path / "out"
        source.write_text("\n".join(map(json.dumps, lines)))
        output.write_text("".join(stored))
        result = run(server, "generate", "--input", source, "--output", output, *flags)
        if result.exception:
            raise result.exception
        return output.read_text().splitlines(keepends=True)

    return go


def test_rows_take_version_2_only_for_its_fields_and_resume(servers, batch):
    lines = [{"prompt": "a"}, {"messages": HI}, {"prompt": ["a", "b"], "seed_scope": "prompt"}]
    for server, versions in [(servers.parsed, [1, 2, 2]), (servers.scoped, [2, 2, 2])]:
        whole = batch(server, lines, *FLAGS, "--receipt")
        rows = list(map(json.loads, whole))
        assert [row["batch_version"] for row in rows] == versions
        assert batch(server, lines, *FLAGS, "--receipt", stored=whole[:2]) == whole
        assert batch(server, lines, *FLAGS[:-2], "--receipt", stored=whole[:1]) == whole

        (thought,), (a, b) = rows[1]["choices"], rows[2]["choices"]
        assert thought["reasoning_content"] == thought["receipt"]["reasoning_content"] != ""
        assert len({rows[2]["seed"], a["seed"], b["seed"]}) == 3
        again = server.client.generate("b", seed=b["seed"], seed_scope="request", max_tokens=16)
        assert list(again.token_ids) == b["token_ids"]
    with pytest.raises(SeedspecError, match="with these flags"):
        batch(servers.scoped, lines, *FLAGS, "--receipt", "--seed-scope=request", stored=whole)


def test_values_that_ask_for_nothing_leave_a_row_as_the_first_release_wrote_it(servers, batch):
    idle = {"skip_special_tokens": True, "include_stop_str_in_output": False, "bad_words": []}
    chat = {"add_generation_prompt": True, "continue_final_message": False}
    chat |= {"reasoning_effort": "none", "chat_template_kwargs": {}}
    bare = [{"prompt": "a"}, {"messages": HI}]
    spelt = [bare[0] | idle | {"add_special_tokens": True}, bare[1] | idle | chat]
    assert batch(servers.plain, spelt, *FLAGS[2:]) == batch(servers.plain, bare, *FLAGS[2:])

    thought = batch(servers.parsed, bare, *FLAGS)  # there "none" does ask for something
    with pytest.raises(SeedspecError, match="row 2 is not of line 2"):
        batch(servers.parsed, bare, *FLAGS, "--reasoning-effort", "none", stored=thought)
    with pytest.raises(SeedspecError, match="reasoning_effort: must be one of"):
        batch(servers.parsed, bare, "--reasoning-effort", "hard")


def findings(server, path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    rows = map(json.loads, run(server, "replay", path, "--json").stdout.splitlines())
    return [row["finding"].rpartition("around it differs in ")[2] for row in rows]


def forged(record, path, value):
    record = copy.deepcopy(record)
    reduce(operator.getitem, path[:-1], record)[path[-1]] = value
    return record


def test_replay_holds_thinking_and_derived_seeds_to_the_receipt(servers, batch, tmp_path):
    http, asked = Http(servers.scoped.url), {**BUDGET, "return_receipt": True}
    (row,) = map(json.loads, batch(servers.scoped, [{"messages": HI}], *FLAGS, "--receipt"))
    chat = http.post(CHAT, messages=HI, **asked)
    last = http.stream(CHAT, messages=HI, **asked | {"max_tokens": 3})[-1]
    texts = http.post(COMPLETIONS, prompt=["a", "b"], max_tokens=4, return_receipt=True)
    assert findings(servers.scoped, tmp_path / "r", [row, chat, last, texts]) == [""] * 5
    forgeries = [
        forged(row, ["choices", 0, "reasoning_content"], "x"),
        forged(chat, ["choices", 0, "message", "reasoning_content"], "x"),
        forged(last, ["choices", 0, "delta", "reasoning"], "Forged"),
        forged(row, ["seed"], 4),
        forged(row, ["choices", 0, "seed"], row["seed"]),
        forged(chat, ["seed"], 3),
    ]
    expected = ["reasoning_content"] * 3 + ["seed"] * 3
    assert findings(servers.scoped, tmp_path / "r", forgeries) == expected


def last_event(http, path, **body):
    """Returns the event that has the receipt."""
    with closing(http.send("POST", path, {**body, "stream": True})) as connection:
        lines = connection.getresponse().read().decode().splitlines()
    (line,) = (it for it in lines if '"receipt_version"' in it)
    return json.loads(line.removeprefix("data: "))


def test_replay_reads_every_route_and_the_end_of_its_stream(services, tmp_path):
    call = '<tool_call>\n{"name": "clock", "arguments": {"hours": 1}}\n</tool_call>'
    chat, said = Chat(HI, tools=[CLOCK]), f"<think>Hm</think>Well{call}"
    model = thinking.saying(tmp_path, chat, said, thinking.template())
    server = services.serve(model, http=True, settings=thinking.PARSED)
    http, clock = Http(server.url), {"type": "function", "name": "clock"}
    bodies = {
        "/v1/responses": {"input": HI, "tools": [clock]},
        "/v1/messages": {
            "messages": HI,
            "max_tokens": 99,
            "tools": [{"name": "clock", "input_schema": {"type": "object"}}],
        },
        CHAT: {"messages": HI, "tools": [{"type": "function", "function": {"name": "clock"}}]},
        COMPLETIONS: {"prompt": "a"},
    }
    bodies = {path: {**body, "return_receipt": True} for path, body in bodies.items()}
    response, message, *_ = wholes = [http.post(path, **body) for path, body in bodies.items()]
    bodies[COMPLETIONS]["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    bodies[COMPLETIONS] |= {"ignore_eos": True, "max_tokens": 30}
    bodies[CHAT]["max_tokens"] = len(response["receipt"]["token_ids"]) - 17  # within the arguments
    event, delta, chunk, _ = ends = [
        last_event(http, path, **body) for path, body in bodies.items()
    ]
    assert findings(server, tmp_path / "r", wholes + ends) == [""] * 8

    more_arguments = [{"index": 0, "function": {"arguments": "9"}}]
    forgeries = [
        (response, ["output", 0, "content", 0, "text"], "x", "reasoning_content"),
        (event, ["response", "output", 1, "content", 0, "text"], "x", "text"),
        (response, ["output", 2, "arguments"], "{}", "tool_calls"),
        (response, ["status"], "incomplete", "finish_reason"),
        (message, ["content", 0, "thinking"], "x", "reasoning_content"),
        (message, ["content", 1, "text"], "x", "text"),
        (message, ["content", 2, "input", "hours"], True, "tool_calls"),
        (message, ["seed"], 1, "seed"),
        (delta, ["delta", "stop_reason"], "end_turn", "finish_reason"),
        (chunk, ["choices", 0, "delta", "tool_calls"], more_arguments, "tool_calls"),
    ]
    found = findings(server, tmp_path / "r", [forged(*it[:3]) for it in forgeries])
    assert found == [it[3] for it in forgeries]


@pytest.mark.parametrize(("name", "extra"), [("scoped", {}), ("parsed", {"seed_scope": "prompt"})])
def test_check_passes_a_server_that_thinks_and_derives_seeds(servers, name, extra):
    settings = Settings(Route.chat, 16, True, {"thinking_token_budget": 5, **extra})
    trial = Trial(Subject(Server(getattr(servers, name).url), settings, lambda: None), None, 2)
    for check in ("unseeded", "streaming"):
        assert run_check(check, trial).status == "passed"


def test_thinking_under_both_names_counts_once_and_is_a_first_token():
    deltas = [{"reasoning_content": it, "reasoning": it} for it in "ab"] + [{"content": "c"}]
    assert read_reply({"choices": [{"delta": it}]} for it in deltas).text == "abc"
    assert all(_has_token({"delta": it}) for it in [*deltas, {"reasoning": "a"}])
    assert not _has_token({"delta": {"role": "assistant", "content": ""}})
