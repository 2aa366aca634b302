"""`seedspec generate --input --output`."""

import fcntl
import json
import os
import random
import signal
import subprocess
import tracemalloc
from pathlib import Path

import pytest

from gateway.config import ReplySettings, RequestLimits
from seedspec import SeedspecError
from seedspec_cli import text_files
from seedspec_cli.batch.jobs import read_jobs
from seedspec_cli.batch.run import run_batch, seed_of
from tests.support.combinations import case
from tests.support.processes import COMMAND, seedspec
from tests.support.services import wait_until

MESSAGES = [{"role": "user", "content": "Héllo\u2028世界"}]
LINES = [
    {"id": "a", "prompt": "Hello"},
    {"prompt": "Hello", "metadata": {"answer": 42}},
    {"messages": MESSAGES, "seed": 0, "n": 2, "logprobs": True, "top_logprobs": 1},
    {"prompt": [7, 8], "max_tokens": 3, "temperature": 0, "return_receipt": True},
    {
        "custom_id": "e",
        "url": "/v1/completions",
        "body": {"prompt": "a", "guided_regex": "[ab]{5}"},
    },
]
DEFAULTS = {"max_tokens": 20, "temperature": 0.7}


def jsonl(lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in.jsonl").write_text(jsonl(LINES))
    return tmp_path / "in.jsonl"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


def run(client, source, output, run_seed=None, concurrency=4, defaults=DEFAULTS, opening=None):
    jobs = read_jobs(source, defaults, opening, num_stored=2)  # any guess must do
    run_batch(client, jobs, output, run_seed, concurrency)
    return output.read_bytes()


def rows_of(data):
    return list(map(json.loads, data.splitlines()))


def test_each_row_is_its_lines_reply_alone(speculative, plain, source, output):
    a, b, chat, ids, wrapped = rows_of(run(speculative, source, output, run_seed=9))
    assert (a["id"], b["metadata"], wrapped["custom_id"]) == ("a", {"answer": 42}, "e")
    assert (a["seed"], b["seed"], chat["seed"]) == (seed_of(9, 0), seed_of(9, 1), 0)
    assert "run_seed" not in chat
    for row, prompt, parameters in [
        (a, "Hello", {}),
        (b, "Hello", {}),
        (chat, MESSAGES, {"n": 2}),
        (ids, [7, 8], {"max_tokens": 3, "temperature": 0}),
        (wrapped, "a", {"regex": "[ab]{5}"}),
    ]:
        replies = plain.generate_many([prompt], **{**DEFAULTS, **parameters}, seed=row["seed"])
        expected = [(reply.text, list(reply.token_ids)) for reply in replies]
        assert [(each["text"], each["token_ids"]) for each in row["choices"]] == expected
    assert a["choices"] != b["choices"]
    assert plain.replay(ids["choices"][0]["receipt"]).proved


def test_a_lines_seed_is_a_published_function():
    """`printf 9:1 | sha256sum` starts with these 16 digits."""
    assert seed_of(9, 1) == 0x6C08CC63F95F37D4 >> 11


def test_it_resumes_from_any_byte_to_the_same_file(speculative, plain, source, output):
    whole = run(speculative, source, output)
    ends = [index + 1 for index, byte in enumerate(whole) if byte == ord("\n")]
    cuts = [*ends, ends[1] - 1, ends[1] + 5, *random.Random(0).sample(range(ends[0], ends[-1]), 12)]
    for turn, cut in enumerate(cuts):
        output.write_bytes(whole[:cut] + b"\0" * (turn % 3))
        assert run([plain, speculative][turn % 2], source, output, None, 1 + turn % 3) == whole


@pytest.mark.parametrize("ending", [case(signal.SIGINT, is_usual=False), signal.SIGKILL])
def test_the_command_resumes_after_an_interruption(front, plain, source, output, ending):
    source.write_text(jsonl({"prompt": "Hello"} for _ in range(30)))
    flags = ["--input", source, "--output", output, "--max-tokens", 100, "--grpc-port", front.port]
    command = [*COMMAND, "generate", *map(str, flags), "--concurrency", "1"]
    # A child inherits an ignored SIGINT, but no handler. A preexec_fn would fork under gRPC.
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, stderr=subprocess.PIPE)
    signal.signal(signal.SIGINT, usual)
    with process:
        wait_until(lambda: output.exists() and b"\n" in output.read_bytes())
        process.send_signal(ending)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode
    stored = rows_of(output.read_bytes())

    result = seedspec("generate", *flags)
    assert result.stderr.startswith(f"30 rows, {len(stored)} from before, run seed ")
    assert len(stored) < 30
    other, run_seed = output.with_name("other"), stored[0]["run_seed"]
    assert output.read_bytes() == run(plain, source, other, run_seed, 30, {"max_tokens": 100})


def test_files_as_people_save_them(plain, source, output):
    clean, text = run(plain, source, output, 1), jsonl(LINES)
    respelt = [dict(reversed(line.items())) | {"stop": None} for line in LINES[:-1]]
    for variant, encoding in [
        (text, "utf-8-sig"),
        (text.replace("\n", "\r\n"), "utf-16"),
        (text.replace("\n", "\r"), "utf-8"),
        ("\n" + text.replace("\n", " \n\t\n"), "utf-8"),
        (text.replace("\n", "\n\ufeff"), "utf-8"),
        (text.rstrip(), "utf-8"),
        (jsonl([*respelt, LINES[-1]]), "utf-8"),
    ]:
        source.write_bytes(variant.encode(encoding))
        output.unlink()
        assert run(plain, source, output, 1) == clean


def test_chat_makes_each_prompt_a_message(plain, source, output):
    source.write_text(jsonl([{"prompt": "Hi", "seed": 1, "logprobs": 2}]))
    system = [{"role": "system", "content": "Be brief"}]
    ((choice,),) = (row["choices"] for row in rows_of(run(plain, source, output, opening=system)))
    reply = plain.generate([*system, {"role": "user", "content": "Hi"}], seed=1, **DEFAULTS)
    assert (choice["text"], len(choice["logprobs"][0]["top"])) == (reply.text, 2)


def test_bad_lines_are_named_before_anything_runs(front, source, output):
    lines = [b'{"prompt": "a"}', b"", b'{"prompt": "a"', b"[]", b'{"text": "a"}']
    lines += [
        b'{"prompt": "a", "answer": 1}',
        b'{"prompt": "caf\xe9"}',
        b'{"prompt": "a", "n": "2"}',
    ]
    source.write_bytes(b"\n".join([*lines, b'{"prompt": "a", "seed": 9223372036854775808}']))
    result = seedspec("generate", "--input", source, "--output", output, "--grpc-port", front.port)
    starts = [
        "is not valid JSON at column 15: Expecting",
        "must be a JSON object",
        "has neither `prompt` nor `messages`",
    ]
    starts += ["answer: is not supported", "holds a lone surrogate, or bytes", "n: ", "seed: "]
    said = result.stderr.removeprefix("seedspec: ").splitlines()
    for number, (line, start) in enumerate(zip(said, starts, strict=True), 3):
        assert line.startswith(f"line {number} of --input: {start}")
    assert (result.returncode, output.exists()) == (1, False)


def test_a_line_that_the_server_refuses_harms_no_other(services, target, source, output, capsys):
    limits = RequestLimits(max_queue=2, max_request_bytes=2000)
    client = services.serve(target, settings={"requests": limits}).client
    lines = [{"prompt": "a"}, {"prompt": "a", "max_tokens": 600}, {"prompt": "a" * 3000}]
    source.write_text("\n" + jsonl([*lines, *[{"prompt": "a"}] * 9]))
    for _ in range(2):
        with pytest.raises(SeedspecError, match="refused 2 of the lines, first line 3"):
            run(client, source, output, concurrency=12)
    rows = rows_of(output.read_bytes())
    assert ["choices" in row for row in rows] == [True, False, False, *[True] * 9]
    assert "line 3 of --input: max_tokens: 600 is too many" in capsys.readouterr().err


def test_it_never_mixes_two_runs_or_spoils_another_file(
    services, target, draft, plain, source, output
):
    short = services.gateway(target, services.verifier(target, max_model_len=99)).client
    whole = run(plain, source, output, 1)
    part, edited = whole[: whole.index(b"\n") + 30], source.with_name("edited")
    edited.write_text(jsonl(LINES[1:]))
    shorter = source.with_name("shorter")
    shorter.write_text(jsonl(LINES[:2]))
    for stored, arguments, cause in [
        (part, {"source": edited}, "its row 1 is not of line 1 of --input"),
        (part, {"defaults": {"max_tokens": 21}}, "with these flags"),
        (part, {"run_seed": 2}, "its row 1 has the run_seed 1, not 2"),
        (whole.replace(b'seed":1,', b'seed":2,', 1), {}, "its row 2 has the run_seed 1, not 2"),
        (part, {"client": services.serve(draft).client}, "its row 1 has the fingerprint fp_"),
        (whole, {"client": short}, "its row 4 has the context_length 512, not 99"),
        (part, {"defaults": {"top_p": 2}}, "^top_p: must be from 0 to 1"),
        (whole, {"source": shorter}, "more rows than --input's 2 lines"),
        (whole.replace(b":1,", b":3,", 1), {}, "has batch_version 3"),
        (b"my notes", {}, "line 1 of --output is not a row"),
        (whole.replace(b'seed":1,', b'seed":"\\u001b",'), {}, "line 1 of --output is not a row"),
        (source.read_bytes(), {}, "line 1 of --output is not a row"),
    ]:
        output.write_bytes(stored)
        with pytest.raises(SeedspecError, match=cause):
            run(**{"client": plain, "source": source, "output": output, **arguments})
        assert output.read_bytes() == stored
    with output.open("wb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(SeedspecError, match="another run is writing"):
            run(plain, source, output)


def test_a_row_that_was_fitted_to_the_context_records_it(services, target, source, output):
    settings = {"replies": ReplySettings(clamps_max_tokens=True)}
    verifier = services.verifier(target, max_model_len=30)
    client = services.gateway(target, verifier, settings=settings).client
    lines = [{}, {"max_tokens": 99}, {"prompt": [7] * 40, "truncate_prompt_tokens": -1}]
    source.write_text(jsonl({"prompt": "a", **it} for it in lines))
    rows = rows_of(run(client, source, output))
    assert [row.get("context_length") for row in rows] == [None, 30, 30]


def test_lines_may_be_added_to_a_finished_run(plain, source, output):
    whole = run(plain, source, output)
    output.write_bytes(whole[: whole.index(b"\n") + 1])
    source.write_text(jsonl(LINES[:2]))
    run(plain, source, output)
    source.write_text(jsonl(LINES))
    assert run(plain, source, output) == whole


def test_a_run_resumes_with_another_priority(plain, source, output):
    whole = run(plain, source, output)
    output.write_bytes(whole[: whole.index(b"\n") + 1])
    assert run(plain, source, output, defaults={**DEFAULTS, "priority": 5}) == whole


def test_the_input_may_be_a_pipe(plain, source, output):
    whole = run(plain, source, output, 1)
    output.write_bytes(whole[: whole.index(b"\n") + 1])
    reader, writer = os.pipe()
    with os.fdopen(reader), os.fdopen(writer, "wb") as pipe:
        pipe.write(source.read_bytes())
        pipe.close()
        assert run(plain, Path(f"/dev/fd/{reader}"), output, 1) == whole


def test_what_was_checked_is_what_runs(plain, source, output):
    whole, jobs = run(plain, source, output, 1), read_jobs(source, DEFAULTS, None)
    source.write_text("something else")
    output.unlink()
    run_batch(plain, jobs, output, 1, 4)
    assert output.read_bytes() == whole


def test_no_line_is_kept_in_memory(source):
    source.write_text(jsonl({"custom_id": f"{i}" * 200, "prompt": "a" * 9000} for i in range(150)))
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_jobs(source, {}, None)) == 150
        assert tracemalloc.get_traced_memory()[1] < source.stat().st_size / 2
    finally:
        tracemalloc.stop()


def test_an_enormous_line_is_named(source, monkeypatch):
    line = json.dumps({"prompt": "a" * 200_000})
    monkeypatch.setattr(text_files, "MAX_LINE_LENGTH", len(line), raising=False)
    source.write_text(f"{line}\n{line}")
    assert [job.request.prompts for job in read_jobs(source, {}, None)] == [["a" * 200_000]] * 2
    source.write_text(f"{line}\n{line} \n")
    with pytest.raises(SeedspecError, match=f"^line 2 of --input: is longer than {len(line)} char"):
        read_jobs(source, {}, None)


PROMPT, CHAT = {"prompt": "a"}, {"messages": MESSAGES}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ({**PROMPT, "return_sampling_mask": True}, "return_sampling_mask: has no place in a row"),
        ({"url": "/v1/embeddings", "body": PROMPT}, "url: must be .*, not '/v1/embeddings'"),
        (
            {"url": "/v1/embeddings", "body": {"input": "a"}},
            "url: must be .*, not '/v1/embeddings'",
        ),
        ({"url": "\x1b[2J", "body": PROMPT}, r"url: must be .*, not '\\x1b\[2J'"),
        ({"url": ["/v1/completions"], "body": PROMPT}, "url: must be"),
        ({"url": "/v1/chat/completions", "body": PROMPT}, "url: is the chat route, but"),
        ({"url": "/v1/completions", "body": CHAT}, "url: is the completions route, but"),
        ({"method": "GET", "body": PROMPT}, "method: must be POST, not 'GET'"),
        ({"answer": 1, "body": PROMPT}, "answer: is not supported beside `body`"),
        ([PROMPT], "must be a JSON object; `jq"),
        ({**PROMPT, "seed": 2.0**53}, "seed: 9007199254740992.0 is too large to be exact"),
        ({**PROMPT, "seed": -1e18}, "seed: -1e.18 is too large to be exact"),
        ({**PROMPT, "seed": 7.5}, "seed: Input should be a valid integer"),
        ({**PROMPT, "metadata": {"score": float("nan")}}, "(?=.*metadata.score)(?=.*NaN)"),
    ],
)
def test_a_line_that_asks_for_something_else_is_named(source, line, cause):
    source.write_text(jsonl([PROMPT, line]))
    with pytest.raises(SeedspecError, match=f"^line 2 of --input: {cause}.*$"):
        read_jobs(source, {}, None)


@pytest.mark.parametrize(
    ("line", "same"),
    [
        ({"method": "post", "url": "/chat/completions", "body": CHAT}, CHAT),
        ({"method": " POST ", "url": "", "body": PROMPT}, PROMPT),
        ({"method": None, "url": "https://a.test/v1/completions/?b=c", "body": PROMPT}, PROMPT),
        ({**PROMPT, "seed": 7.0}, {**PROMPT, "seed": 7}),
        ({"body": {**PROMPT, "seed": 1 - 2.0**53}}, {**PROMPT, "seed": 1 - 2**53}),
        *(
            ({**PROMPT, name: 2.0}, {**PROMPT, name: 2})
            for name in ("max_tokens", "min_tokens", "n", "top_k", "logprobs", "priority")
        ),
        (
            {"prompt": [[7.0]], "stop_token_ids": [2.0], "best_of": 1.0},
            {"prompt": [7], "stop_token_ids": [2]},
        ),
        (
            {**CHAT, "max_completion_tokens": 2.0, "logprobs": True, "top_logprobs": 1.0},
            {**CHAT, "max_tokens": 2, "logprobs": True, "top_logprobs": 1},
        ),
    ],
)
def test_lines_that_mean_the_same(source, line, same):
    source.write_text(jsonl([line, same]))
    one, other = read_jobs(source, {}, None)
    assert one.digest == other.digest


def test_chat_makes_a_prompt_fit_the_chat_route(source):
    source.write_text(jsonl([{"url": "/v1/chat/completions", "body": PROMPT}, PROMPT]))
    one, other = read_jobs(source, {}, [])
    assert one.digest == other.digest


def test_a_whole_float_is_an_integer_only_where_one_is_due(plain, source, output):
    source.write_text(jsonl([{"id": 1.0, "metadata": {"seed": 7.0}, **PROMPT, "seed": 7.0}]))
    assert b'"id":1.0,"metadata":{"seed":7.0},"seed":7,' in run(plain, source, output)


def test_a_repeated_custom_id_is_warned_of(plain, source, output, capsys):
    labels = ["\x1b[2J", None, 1, "1", None, "\x1b[2J", *[1] * 11]
    source.write_text(jsonl({"custom_id": it, **PROMPT, "max_tokens": 1} for it in labels))
    assert [row["custom_id"] for row in rows_of(run(plain, source, output))] == labels
    said = [it.removeprefix("seedspec: warning: ") for it in capsys.readouterr().err.splitlines()]
    assert said[:-1] == [
        r'line 6 of --input repeats the custom_id "\u001b[2J" of line 1',
        *(f"line {number} of --input repeats the custom_id 1 of line 3" for number in range(7, 16)),
        "and 2 more repeat a custom_id",
    ]


def test_a_line_for_another_model_is_named_before_anything_runs(plain, source, output):
    source.write_text(jsonl({**PROMPT, "model": it} for it in (None, plain.model().name, "b", "a")))
    with pytest.raises(SeedspecError, match=r"^line 3 of --input: model: 'b' is not served"):
        run(plain, source, output)
    assert not output.exists()
