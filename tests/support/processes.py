"""The seedspec command, as real processes."""

import contextlib
import os
import re
import subprocess
import sys

COMMAND = [sys.executable, "-m", "seedspec_cli"]


def seedspec(*arguments, stdin="", env=None):
    """Runs to its end."""
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        timeout=240,
    )


class Server(contextlib.AbstractContextManager):
    """A server command, once it has said that it is ready. `log` is what it said until then."""

    def __init__(self, command, *arguments, env=None):
        self.process = subprocess.Popen(
            # With SIGINT ignored, as a script's `&` starts it.
            ["sh", "-c", 'trap "" INT; exec "$@"', "sh", *COMMAND, command, *map(str, arguments)],
            stderr=subprocess.PIPE,
            text=True,
            env={**os.environ, **(env or {})},
            start_new_session=True,
        )
        self.log = ""
        for line in self.process.stderr:
            self.log += line
            if ready := re.search(rf" {command} +INFO (?:ready|listening) on ([\d.]+:(\d+))", line):
                self.address, self.port = ready[1], int(ready[2])
                return
        self.process.communicate()
        raise AssertionError(f"`seedspec {command}` did not start:\n{self.log}")

    def __exit__(self, *_):
        self.process.terminate()
        self.process.communicate(timeout=30)
