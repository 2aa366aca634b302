"""The bits that are pinned for each kernel family, and the command that pins them.

python -m benchmarks.gpu_job.goldens RESULTS.json

It needs no GPU, so the results may come from another machine.
"""

import argparse
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.gpu_job.results import Results

GOLDENS = Path(__file__).resolve().parents[2] / "tests/golden"


def golden_path(folder: Path, bits: Mapping[str, Any]) -> Path:
    """Returns the file for the family, numerics version and model that gave `bits`."""
    name = f"gpu-{bits['numerics']}-{bits['family']}-{bits['model']}"
    return folder / (re.sub(r"[^\w.]+", "-", name.lower()) + ".json")


def differences(bits: Mapping[str, Any], pinned: Mapping[str, Any]) -> list[str]:
    """Returns a line for each reply that is not the pinned one."""
    if bits["weights"] != pinned["weights"]:
        return ["this is another model than the one that was pinned"]
    ours, theirs = bits["replies"], pinned["replies"]
    return [
        f"the reply to {name!r} does not have the pinned bits"
        for name in sorted({*ours, *theirs})
        if ours.get(name) != theirs.get(name)
    ]


def pin(results: Results, folder: Path) -> list[Path]:
    """Writes the bits of a `bits` part that passed, and returns the files. It changes none."""
    record = results.parts.get("bits", {})
    if record.get("status") != "passed":
        raise SystemExit(f"{results.path} has no `bits` part that passed")
    files = {golden_path(folder, bits): bits for bits in record["bits"]}
    for path, bits in files.items():
        if path.exists() and differences(bits, json.loads(path.read_text())):
            raise SystemExit(f"{path} has other bits. New ones need a new family or numerics.")
    for path, bits in files.items():
        path.write_text(json.dumps(bits, indent=1) + "\n")
    return list(files)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Pin the bits that `make gpu-check` recorded.")
    parser.add_argument("results", type=Path)
    print(*pin(Results(parser.parse_args().results), GOLDENS), sep="\n")
