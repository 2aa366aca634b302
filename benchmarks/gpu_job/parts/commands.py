"""The parts that run a command: the GPU tests, the benchmark of steps, and `seedspec check`."""

import json
import os
import signal
import subprocess
import sys
from collections import deque
from contextlib import suppress

from benchmarks.gpu_job.job import CHECKOUT, Job
from benchmarks.gpu_job.results import Record

_KEPT_LINES = 200
_GRACE_SECONDS = 15.0


def run_tests(job: Job, record: Record) -> None:
    selection = ["--confcutdir", "tests/gpu", "tests/gpu", "-m", "not index and not gpu_less"]
    _run_module(record, "pytest", *selection, "--tb=short", "--durations=5")


def time_steps(job: Job, record: Record) -> None:
    _run_module(record, "benchmarks.gpu")


def run_check(job: Job, record: Record) -> None:
    """Runs `seedspec check` on a gateway that always drafts, and against one that never does."""
    services = job.services(job.plan.setup, record)
    drafted = services.gateway(job.plan.draft_tokens)
    output = job.options.folder / "check.json"
    output.unlink(missing_ok=True)
    flags = [f"--output={output}", *job.plan.check_flags]
    if job.plan.check_against:
        flags.append(f"--against={services.gateway(0).url}")
    _run_module(record, "seedspec_cli", "check", drafted.url, *flags)
    if output.exists():
        report = json.loads(output.read_text())
        record.add(report=report)
        for check in report["checks"]:
            if check["status"] != "passed":  # seedspec has all that a check may be skipped for
                record.fail(f"{check['name']} {check['status']}: {check['summary']}")


def _run_module(record: Record, module: str, *arguments: str) -> None:
    """Runs `python -m`, and shows its output. The record gets the end of that, and any failure."""
    environment = {name: it for name, it in os.environ.items() if not name.startswith("SEEDSPEC_")}
    lines: deque[str] = deque(maxlen=_KEPT_LINES)
    process = subprocess.Popen(
        [sys.executable, "-u", "-m", module, *arguments],
        cwd=CHECKOUT,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    assert process.stdout
    with process:
        try:
            for line in process.stdout:
                print(line, end="", flush=True)
                lines.append(line.rstrip())
            process.wait()
        except KeyboardInterrupt:  # let it stop its own children, and report what it has found
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                lines += process.communicate(timeout=_GRACE_SECONDS)[0].splitlines()
            raise
        finally:
            process.kill()
            record.add(output=list(lines))
    if process.returncode:
        record.fail(f"{module} exited with status {process.returncode}")
