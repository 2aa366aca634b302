"""Prints an image's share of pyproject.toml's dependencies.

python deploy/requirements.py gateway|worker
"""

import re
import sys
import tomllib
from pathlib import Path

ENGINE_ONLY = {"psutil", "safetensors", "torch", "transformers"}


def requirements(image: str) -> list[str]:
    listed: list[str] = tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]
    left_out = {"gateway": ENGINE_ONLY, "worker": set()}[image]
    return [each for each in listed if re.split(r"[^\w.-]", each)[0] not in left_out]


if __name__ == "__main__":
    print(*requirements(sys.argv[1]), sep="\n")
