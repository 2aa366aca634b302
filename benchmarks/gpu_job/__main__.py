"""python -m benchmarks.gpu_job [PART]..."""

import argparse
import math
import os
from pathlib import Path

import torch

from benchmarks.gpu_job.goldens import GOLDENS
from benchmarks.gpu_job.job import CHECKOUT, PARTS, Job, Options
from benchmarks.gpu_job.plans import FULL, PLANS
from benchmarks.gpu_job.results import Results


def _positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a number above 0")
    return value


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_job", description="Check a GPU.")
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default, all")
    add("--results", type=Path, default=CHECKOUT / "build/gpu-check.json", help="the JSON file")
    add("--folder", type=Path, default=CHECKOUT / "build/gpu-check", help="for the checkpoints")
    add("--plan", choices=PLANS, default=FULL.name, help="tiny suits Triton's interpreter")
    add("--backend", choices=["triton", "flash"], default=Options.backend, help="the workers'")
    add("--bandwidth", type=_positive, metavar="TB/s", help="for the floor; by default, measured")
    add("--part-seconds", type=_positive, default=Options.part_seconds, help="each part's limit")
    given = parser.parse_args()
    if unknown := [name for name in given.parts if name not in PARTS]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(PARTS)}")

    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if given.plan == FULL.name and is_interpreted:
        parser.error("TRITON_INTERPRET is set, and only --plan tiny suits the interpreter")
    if not (is_interpreted or torch.cuda.is_available()):
        parser.error(f"PyTorch {torch.__version__} finds no GPU")

    bandwidth = given.bandwidth and given.bandwidth * 1e12
    options = Options(given.folder.resolve(), GOLDENS, given.backend, bandwidth, given.part_seconds)
    with Job(PLANS[given.plan], options, Results(given.results)) as job:
        return 0 if job.run(given.parts or list(PARTS)) else 1


if __name__ == "__main__":
    raise SystemExit(main())
