"""Starts servers, and runs each client in an environment of its own, since their pins conflict."""

import contextlib
import inspect
import json
import os
import re
import subprocess
import textwrap
from pathlib import Path

from tests.support.processes import Server

ROOT = Path(__file__).parents[2]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NO_CALLS_HOME = {
    "HF_DATASETS_OFFLINE": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


@contextlib.contextmanager
def serving(model, *flags):
    """Runs `seedspec serve`, and gives its URL, without /v1."""
    usual = ["--draft=none", "--grpc-port=0", "--http-port=0", "--kv-cache-tokens=16384"]
    with Server("serve", "--model", model, *usual, *flags) as server:
        yield server.url


def recipe(heading, url):
    """Returns the code under a heading of docs/examples.md, for SmolLM2 at the URL."""
    page = (ROOT / "docs" / "examples.md").read_text()
    code = re.search(rf"^#+ {heading}\n.*?^```\w+\n(.*?)^```", page, re.M | re.S)[1]
    return code.replace("http://127.0.0.1:8000", url).replace("-1.7B-", "-135M-")


class Environment:
    """What `make build/clients/NAME/installed` makes of requirements/NAME.txt."""

    def __init__(self, name, folder):
        self._bin, self.folder = ROOT / "build" / "clients" / name / "bin", folder
        assert self._bin.exists(), f"run: make build/clients/{name}/installed"

    def run(self, program, *arguments, **variables):
        """Runs one of its programs, which must succeed. Returns what that printed."""
        return self._run([self._bin / program, *map(str, arguments)], variables)

    def shell(self, commands):
        """Runs them as `run` does, with its programs on the path."""
        return self._run(["sh", "-ec", commands], {"PATH": f"{self._bin}:{os.environ['PATH']}"})

    def call(self, function, *arguments, **variables):
        """Runs a function there, and returns its result. Only its source travels, so it does its
        own imports. Its arguments and its result are JSON values.
        """
        script, result = self.folder / "called.py", self.folder / "result.json"
        script.write_text(
            f"{textwrap.dedent(inspect.getsource(function))}\n"
            "import json, pathlib\n"
            f"result = {function.__name__}(*json.loads({json.dumps(arguments)!r}))\n"
            f"pathlib.Path({result.name!r}).write_text(json.dumps(result))\n"
        )
        self.run("python", script, **variables)
        return json.loads(result.read_text())

    def _run(self, command, variables):
        ended = subprocess.run(
            command,
            capture_output=True,
            text=True,
            cwd=self.folder,
            env={**os.environ, **_NO_CALLS_HOME, **variables},
            timeout=280,
        )
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout
