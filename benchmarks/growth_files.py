"""The time and peak memory of a batch and of `replay`, at a usual size and at ten times it.

python -m benchmarks.growth_files

Each figure is of the whole command, its start included. The server has a tiny model with made-up
weights, so that reading the files is what takes the time.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import typer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, logging

from seedspec import Client
from seedspec_cli.batch.jobs import read_jobs
from seedspec_cli.launcher import Launcher
from seedspec_cli.reply_json import reply_json
from seedspec_cli.stack import Stack


@dataclass(frozen=True)
class Cost:
    what: str
    file: Path
    seconds: float
    cpu_seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        size, peak = self.file.stat().st_size / 1e6, self.peak_bytes / 1e6
        return f"{self.what:46}{size:9.1f}{self.seconds:9.1f}{self.cpu_seconds:9.1f}{peak:9.0f}"


def save_tiny_model(folder: Path) -> str:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({it: index for index, it in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "vocab_size": 256, "max_position_embeddings": 4096}
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    LlamaForCausalLM(LlamaConfig.from_dict(sizes)).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    return str(folder)


def measure(what: str, file: Path, flags: list[str], until: Callable[[], bool] | None) -> Cost:
    """Runs a command to its end, or until something has come about.

    Its memory is sampled, since the system's own peak for a child starts at its parent's size.
    """
    start, cpu_seconds, peak = time.perf_counter(), 0.0, 0
    command = [sys.executable, "-m", "seedspec_cli", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        watched = psutil.Process(child.pid)
        while child.poll() is None and not (until and until()):
            with suppress(psutil.NoSuchProcess):
                cpu_seconds = sum(watched.cpu_times()[:2])
                peak = max(peak, watched.memory_info().rss)
            time.sleep(0.01)
        seconds = time.perf_counter() - start
        child.kill()
    if not (until() if until else child.returncode == 0):
        sys.exit(f"{what}: the command failed")
    return Cost(what, file, seconds, cpu_seconds, peak)


def batch(folder: Path, port: str, num_lines: int) -> Iterator[Cost]:
    source, output = folder / "input.jsonl", folder / f"output-{num_lines}.jsonl"
    with source.open("w") as file:
        for index in range(num_lines):
            messages = [{"role": "user", "content": f"{index:06}. " + "Why is it so? " * 6}]
            body = {"messages": messages, "max_tokens": 1, "temperature": 0.7, "seed": index}
            line = {"custom_id": f"q{index:06}", "url": "/v1/chat/completions", "body": body}
            print(json.dumps(line), file=file)
    flags = ["generate", "--input", str(source), "--output", str(output), "--grpc-port", port]

    def next_row(what: str) -> Cost:
        before = output.stat().st_size
        what = f"batch of {num_lines:,} lines, {what}"
        return measure(what, source, flags, lambda: output.stat().st_size > before)

    output.touch()
    yield next_row("first row")

    # Stand-ins for the stored rows, which would take minutes to generate.
    row = json.loads(output.read_bytes().splitlines()[0])
    with output.open("w") as file:
        digests = read_jobs(source, {}, None, num_lines).digests()
        for index, (_, digest) in zip(range(num_lines - 1), digests, strict=False):
            row |= {"index": index, "request": digest}
            print(json.dumps(row, separators=(",", ":")), file=file)
    yield next_row("resumed at its last")


def replay(what: str, file: Path, port: str, text: str) -> Cost:
    file.write_text(text)
    return measure(f"replay of {what}", file, ["replay", str(file), "--grpc-port", port], None)


def replays(folder: Path, port: str, client: Client, scale: int) -> Iterator[Cost]:
    file, count, tokens = folder / "receipts", 500 * scale, 200 * scale
    receipt = client.generate("Hi", max_tokens=8, ignore_eos=True, return_receipt=True).receipt
    yield replay(f"{count:,} receipts", file, port, f"{receipt}\n" * count)
    reply = client.generate(
        "Hi", max_tokens=tokens, ignore_eos=True, logprobs=5, return_receipt=True
    )
    indented = json.dumps(reply_json(reply), indent=2)
    yield replay(f"an indented reply of {tokens:,} tokens", file, port, indented)


def main() -> None:
    with tempfile.TemporaryDirectory() as name, Launcher() as launcher:
        folder = Path(name)
        stack = Stack(launcher, save_tiny_model(folder / "model"), None, device="cpu", threads=1)
        address = launcher.address_of(stack.gateway())
        port = address.rpartition(":")[2]
        print(f"{'':46}{'file, MB':>9}{'seconds':>9}{'of CPU':>9}{'peak, MB':>9}")
        with Client(address) as client:
            for scale in (1, 10):
                for costs in (
                    batch(folder, port, 10_000 * scale),
                    replays(folder, port, client, scale),
                ):
                    for cost in costs:
                        print(cost, flush=True)


if __name__ == "__main__":
    typer.run(main)
