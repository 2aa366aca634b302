"""`seedspec bench`."""

import json

import pytest
from typer.testing import CliRunner

from seedspec import SeedspecError
from seedspec_cli.app import build_app
from seedspec_cli.bench.figures import Run, summarize
from seedspec_cli.bench.prompts import BenchPrompt, read_prompts
from seedspec_cli.bench.timing import Sample
from tests.support.processes import seedspec


def test_two_servers_take_turns_and_tokens_come_from_usage(front, services, target, tmp_path):
    other, output, plot = services.serve(target, http=True), tmp_path / "a.json", tmp_path / "a.png"
    flags = ["--concurrency", "1,12", "--repeats", 2, "--max-tokens", 20]
    flags += ["--extra-body", '{"ignore_eos": true}', "--output", output, "--plot", plot]
    result = seedspec("bench", f"[plain]={other.url}", f"{front.url}/v1/", *flags)
    assert result.returncode == 0, result.stderr
    rows = 2 * (1 + 4)  # at two concurrencies: in all, and for each task
    assert result.stdout.count("[plain]") == result.stdout.count("127.0.0.1") == rows
    assert plot.read_bytes().startswith(b"\x89PNG")

    written = json.loads(output.read_text())
    runs = [(run["server"], run["concurrency"], len(run["samples"])) for run in written["runs"]]
    assert runs == [(0, 1, 8), (1, 1, 8)] * 2 + [(0, 12, 12), (1, 12, 12)] * 2
    assert {each["completion_tokens"] for run in written["runs"] for each in run["samples"]} == {20}
    assert [row["acceptance"] is None for row in written["results"]] == [True, False] * 2


def test_a_category_and_a_servers_name_are_shown_as_text(front, tmp_path):
    path, categories = tmp_path / "prompts", ["\x1b]0;a\x07\x9b2J", "[/b]:smile:", "a\u202eb"]
    path.write_text("\n".join(json.dumps({"prompt": "a", "category": it}) for it in categories))
    flags = ["--prompts", str(path), "--repeats", "1", "--max-tokens", "2"]
    shown = CliRunner().invoke(build_app(), ["bench", f"\x1b[2J={front.url}", *flags]).stdout
    for text in (r"\x1b]0;a\x07\x9b2J", "[/b]:smile:", r"a\u202eb", r"\x1b[2J"):
        assert text in shown
    assert shown.replace("\n", "").isprintable()


def test_a_refusal_is_reported_in_one_line(front):
    result = seedspec("bench", front.url, "--temperature", -1)
    (line,) = filter(None, result.stderr.splitlines())
    assert result.returncode == 1
    assert "answered 400" in line
    assert "temperature: must be" in line


def test_the_figures_of_known_timings():
    def run(seconds):
        samples = [Sample("a", 0.5, seconds, 30, 11, 6, 2), Sample("b", 1.5, 0.0, 10, 1, 0, 0)]
        return Run(0, 1, 2 + seconds, samples)

    figures = summarize([run(1), run(2), run(4)], baseline=[run(4)] * 3)
    assert figures["throughput"] == {"median": 3, "min": 2, "max": 4}
    assert figures["decode_ratio"] == {"median": 2, "min": 1, "max": 4}
    assert figures["by_task"]["a"]["decode_rate"] == {"median": 5, "min": 2.5, "max": 10}
    assert figures["by_task"]["b"] == {"decode_rate": None, "decode_ratio": None}
    assert (figures["prefill_rate"], figures["acceptance"]) == (20, 0.75)
    assert (figures["first_token_seconds"]["p50"], figures["seconds_per_token"]["p50"]) == (1, 0.2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompt_files_as_people_save_them(tmp_path, encoding):
    path = tmp_path / "prompts"
    path.write_bytes("Café {a}\r\n\r\none\u2028line".encode(encoding))
    assert [prompt.text for prompt in read_prompts(path, None)] == ["Café {a}", "one\u2028line"]
    rows = [{"category": name, "turns": [name, "more"]} for name in ("stem", "qa", "writing")]
    path.write_bytes("\r\n".join(map(json.dumps, rows)).encode(encoding))
    assert read_prompts(path, 1) == [BenchPrompt("conversation", "stem"), BenchPrompt("qa", "qa")]


@pytest.mark.parametrize("line", ['{"turns": []}', "[" * 9000], ids=["no turn", "too deep"])
def test_a_bad_line_is_named(tmp_path, line):
    path = tmp_path / "prompts"
    path.write_text(f'{{"prompt": "a"}}\n\n{line}\n')
    with pytest.raises(SeedspecError, match="line 3 of --prompts"):
        read_prompts(path, None)


@pytest.mark.parametrize(("name", "indent"), [("prompts.json", 2), ("prompts", None)])
def test_a_json_array_is_not_taken_for_text(tmp_path, name, indent):
    (tmp_path / name).write_text(json.dumps([{"prompt": "a"}], indent=indent))
    with pytest.raises(SeedspecError, match="line 1 of --prompts is not a JSON object"):
        read_prompts(tmp_path / name, None)
