"""Seconds from `seedspec serve` to its first 200 on /ready, with the models' files cached.

python -m benchmarks.start [--baseline PYTHON]

`--baseline` names the interpreter of another install, which then takes turns with this one.
"""

import contextlib
import signal
import statistics
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import typer

from seedspec.transport.rpc import bind


def seconds_to_ready(python: str, *more_flags: str) -> float:
    with bind("127.0.0.1", 0) as probe:
        port = probe.getsockname()[1]
    flags = ["--grpc-port=0", f"--http-port={port}", *more_flags]
    start = time.perf_counter()
    with subprocess.Popen(
        [python, "-P", "-m", "seedspec_cli", "serve", *flags], stderr=subprocess.DEVNULL
    ) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/ready", timeout=5).close()
                    return time.perf_counter() - start
                time.sleep(0.1)
        finally:
            server.send_signal(signal.SIGINT)
    raise SystemExit(f"`seedspec serve` failed with {python}: run it to see why")


def main(baseline: Path | None = None, repeats: int = 3) -> None:
    pythons = {"this install": sys.executable, **({"baseline": str(baseline)} if baseline else {})}
    turns = [[seconds_to_ready(python) for python in pythons.values()] for _ in range(repeats)]
    for name, own in zip(pythons, zip(*turns, strict=True), strict=True):
        print(f"{name}: {statistics.median(own):.1f} s ({min(own):.1f} to {max(own):.1f})")


if __name__ == "__main__":
    typer.run(main)
