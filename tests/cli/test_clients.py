"""`seedspec generate`, `chat` and `demo`."""

import json
import re
import socket

import pytest

from tests.support.processes import seedspec


@pytest.fixture
def flags(speculative):
    return ["--grpc-port", speculative.address.rpartition(":")[2], "--seed", 3, "--max-tokens", 12]


def reply(client, prompt, **parameters):
    return client.generate(prompt, seed=3, max_tokens=12, **parameters)


def as_read(text):
    """`subprocess` translates newlines."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def test_generate_prints_the_reply_alone_on_standard_output(flags, plain):
    result = seedspec("generate", "Hello", "--top-k", 5, *flags)
    assert result.stdout == as_read(reply(plain, "Hello", top_k=5).text + "\n")
    assert "seed 3, fp_" in result.stderr


def test_generate_reads_standard_input_and_prints_json(flags, plain):
    result = seedspec(
        "generate", "-", "--system", "Hi", "--logprobs", 1, *flags, stdin="\ufeff世界"
    )
    messages = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "世界"}]
    expected, printed = reply(plain, messages, logprobs=1), json.loads(result.stdout)
    assert (printed["text"], printed["token_ids"]) == (expected.text, list(expected.token_ids))
    (top,) = expected.logprobs[0].top
    assert printed["logprobs"][0]["top"] == [{**top._asdict(), "token_bytes": [*top.token_bytes]}]


def test_generate_escapes_what_the_locale_cannot_encode(flags, plain):
    result = seedspec("generate", "Hello", *flags, env={"PYTHONIOENCODING": "ascii"})
    text = reply(plain, "Hello").text
    assert not text.isascii()
    assert result.stdout == as_read(text.encode("ascii", "backslashreplace").decode() + "\n")


def test_generate_says_in_one_line_what_went_wrong(flags):
    result = seedspec("generate", "Hello", "--top-p", 2, *flags)
    assert result.returncode == 1
    assert result.stderr == "seedspec: top_p: must be from 0 to 1, not 2.0\n"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        result = seedspec("generate", "Hello", "--grpc-port", deaf.getsockname()[1])
    (line,) = result.stderr.splitlines()
    assert line.startswith("seedspec: the server at 127.0.0.1:")


def test_chat_keeps_the_history_until_it_is_cleared(flags, plain):
    result = seedspec("chat", *flags, stdin=f"one\n{'x' * 600}\ntwo\n/clear\none\n")
    history = [{"role": "user", "content": "one"}]
    first = reply(plain, history).text
    history += [{"role": "assistant", "content": first}, {"role": "user", "content": "two"}]
    assert result.stdout == as_read(f"{first}\n{reply(plain, history).text}\n{first}\n")
    assert "leave no room for a reply" in result.stderr


def test_chat_colours_tokens_by_origin(flags, plain):
    result = seedspec("chat", "--color", *flags, "--max-tokens", 80, stdin="one\n")
    text = plain.generate([{"role": "user", "content": "one"}], seed=3, max_tokens=80).text
    shown = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda it: ascii(it[0])[1:-1], text)
    assert re.sub(r"\x1b\[[\d;]+m", "", result.stdout) == shown + "\n"
    for style, name in [("32", "accepted draft"), ("4;31", "correction"), ("36", "bonus")]:
        assert f"\x1b[{style}m" in result.stdout
        assert f"\x1b[{style}m{name}" in result.stderr
    assert re.search(r"tokens/s, \d+ of \d+ drafts accepted \(\d+%\)", result.stderr)


def test_the_version():
    assert re.fullmatch(r"seedspec \d+\.\d+\.\d+\n", seedspec("--version").stdout)


def test_generate_wants_a_prompt_or_two_files():
    for arguments in ([], ["Hi", "--input", "a", "--output", "b"], ["--input", "a"]):
        assert "either a prompt, or both" in seedspec("generate", *arguments).stderr


def test_the_demo_finds_every_reply_identical(target, draft):
    result = seedspec("demo", "--model", target, "--draft", draft, "--max-tokens", 8)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("4 of 4") >= 3
    assert "Every reply has the same tokens" in result.stdout
    assert "status=OK" not in result.stderr
