"""Installs the last commit as a user would, in new environments outside the checkout.

python -m tests.installs

Each gets the newest dependencies that pyproject.toml allows, and not those of constraints.txt.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from seedspec import Client
from tests.golden.replies import PRETRAINED
from tests.support.processes import Server

CHECKOUT = Path(__file__).resolve().parents[1]
RECEIPTS = CHECKOUT / "tests/golden/receipts-1.jsonl"


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def check(source):
    with tempfile.TemporaryDirectory() as folder:
        run(sys.executable, "-m", "venv", ".", cwd=folder)
        run("bin/pip", "install", "--quiet", source, cwd=folder)
        flags = "--model", PRETRAINED, "--draft", PRETRAINED, "--device", "cpu"
        ports = "--grpc-port", 0, "--http-port", 0
        with (
            Server("serve", *flags, *ports, program=["bin/seedspec"], cwd=folder) as server,
            Client(server.address) as client,
        ):
            assert client.model().fingerprint_parts["kernels"] == "native-cpu", server.log
            pieces = list(client.stream("Once upon a time", seed=7, max_tokens=24))
            assert len(pieces) > 1
            port = "--grpc-port", str(server.port)
            proof = run("bin/seedspec", "replay", RECEIPTS, *port, cwd=folder)
    print(f"{source}\n  streamed {''.join(piece.text for piece in pieces)!r}\n  {proof}")


def main():
    url = f"git+{CHECKOUT.as_uri()}"
    with tempfile.TemporaryDirectory() as folder:
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", url, cwd=folder)
        (wheel,) = Path(folder).glob("seedspec-*.whl")
        check(str(wheel))
    check(url)


if __name__ == "__main__":
    main()
