"""`seedspec replay`."""

import copy
import json
import operator
from functools import reduce

import pytest

from tests.support.http import CHAT, COMPLETIONS, Http
from tests.support.processes import Server, seedspec


@pytest.fixture
def replay(front, tmp_path):
    def run(text, *flags, encoding="utf-8"):
        (tmp_path / "receipts").write_bytes(text.encode(encoding, "surrogateescape"))
        return seedspec("replay", tmp_path / "receipts", "--grpc-port", front.port, *flags)

    return run


@pytest.fixture
def receipt(plain):
    return plain.generate("Hello", seed=1, max_tokens=20, return_receipt=True).receipt


def test_a_servers_own_log_is_proved(target, tmp_path):
    log = tmp_path / "receipts.jsonl"
    flags = "--model", target, "--grpc-port", 0, "--http-port", 0, "--receipts", log
    with Server("serve", *flags) as server:
        Http(server.url).post(COMPLETIONS, prompt=["a", "b"], n=2, max_tokens=10, ignore_eos=True)
        result = seedspec("replay", log, "--grpc-port", server.port)
    assert (result.returncode, result.stdout) == (0, "4 of 4 receipts proved: 40 tokens\n")


def test_replies_that_carry_receipts_are_read_and_held_to_them(front, replay):
    http = Http(front.url)
    asked = {"max_tokens": 10, "seed": 2, "return_receipt": True, "return_token_ids": True}
    chat = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, **asked}
    flags = "--seed", 2, "--max-tokens", 10, "--logprobs", 1, "--grpc-port", front.port
    records = [
        json.loads(seedspec("generate", "Hi", "--receipt", *flags).stdout),
        http.post(CHAT, **chat),
        http.post(COMPLETIONS, prompt="Hi", logprobs=1, **asked),
        http.stream(CHAT, **chat)[-1],
        http.stream(COMPLETIONS, prompt="Hi", **asked)[-1],
    ]
    assert replay("\n".join(map(json.dumps, records))).stdout.startswith("5 of 5 receipts proved")
    indented = "\n".join(json.dumps(record, indent=2) for record in records)
    assert replay(indented).stdout.startswith("5 of 5 receipts proved")

    call = {"function": {"name": "wire_money", "arguments": "{}"}}
    forgeries = [
        (0, ["token_ids", 3], 9, "token_ids"),
        (0, ["logprobs", 3, "logprob"], -1.0, "logprobs"),
        (0, ["fingerprint"], "fp_0", "fingerprint"),
        (1, ["prompt_token_ids", 0], 9, "prompt_token_ids"),
        (1, ["choices", 0, "message", "content"], "Forged", "text"),
        (1, ["choices", 0, "message", "tool_calls"], [call], "tool_calls"),
        (1, ["choices", 0, "logprobs", "content", 0, "logprob"], -1.0, "logprobs"),
        (2, ["seed"], 3, "seed"),
        (2, ["choices", 0, "finish_reason"], "stop", "finish_reason"),
        (3, ["choices", 0, "delta", "content"], "Forged", "text"),
        (4, ["choices", 0, "text"], "Forged", "text"),
    ]
    lines = []
    for index, (*path, last), value, _ in forgeries:
        forged = copy.deepcopy(records[index])
        reduce(operator.getitem, path, forged)[last] = value
        lines.append(json.dumps(forged))
    lines.append(json.dumps(http.post(COMPLETIONS, prompt="Hi", echo=True, **asked)))
    *findings, echo = replay("\n".join(lines)).stdout.splitlines()
    assert [it.rpartition("around it differs in ")[2] for it in findings] == [
        it[3] for it in forgeries
    ]
    assert "as with echo; audit the receipt alone" in echo


def test_each_line_that_is_not_proved_is_named_and_the_rest_go_on(replay, receipt):
    forged = json.loads(receipt)
    token = forged["token_ids"][7]
    forged["token_ids"][7] += 1
    lines = ["{", "", json.dumps(forged), '{"text": "a"}', '{"a": "\udcff"}', receipt]
    result = replay("\n".join(lines))
    assert result.returncode == 1
    assert result.stderr == "seedspec: 1 of 5 receipts proved, 1 failed, 3 not audited\n"
    torn, changed, bare, binary = result.stdout.splitlines()
    assert torn.startswith("line 1: it is not valid JSON")
    assert changed.startswith(f"line 3: token_ids[7] is {token + 1} ")
    assert f"where this model and seed give {token} " in changed
    assert bare == "line 4: it has no receipt"
    assert binary.startswith("line 5: it holds a lone surrogate, or bytes that are not UTF-8")

    rows = list(map(json.loads, replay("\n".join(lines), "--json").stdout.splitlines()))
    assert [row["status"] for row in rows][1::3] == ["failed", "proved"]
    assert (rows[1]["proved_tokens"], rows[1]["expected_token_id"]) == (7, token)


def test_a_torn_indented_receipt_costs_no_other(replay, plain):
    receipt = plain.generate("Hello", seed=1, max_tokens=1, return_receipt=True).receipt
    indented = json.dumps(json.loads(receipt), indent=2) + "\n"
    result = replay(indented[: indented.index('"top_p"')] + "\n" + indented * 20)
    assert result.stdout == "line 1: it is not valid JSON: it is cut short\n"
    assert result.stderr == "seedspec: 20 of 21 receipts proved, 0 failed, 1 not audited\n"


def test_a_file_as_windows_saves_it(replay, receipt):
    result = replay(f"{receipt}\r\n\r\n{receipt}", encoding="utf-16")
    assert result.stdout == "2 of 2 receipts proved: 40 tokens\n"


@pytest.mark.parametrize(("text", "cause"), [("\n", "is empty\n"), ("[]", "has no receipts\n")])
def test_an_empty_file_proves_nothing(replay, text, cause):
    result = replay(text)
    assert (result.returncode, result.stderr.endswith(cause)) == (1, True)
