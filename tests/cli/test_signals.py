"""Signals end the server commands, in any order and at any moment."""

import os
import shutil
import socket
from signal import SIGINT, SIGTERM

import psutil
import pytest

from tests.support.processes import Server
from tests.support.services import wait_until

PORTS = ["--grpc-port=0", "--http-port=0"]


@pytest.fixture
def stuck(target, tmp_path):
    """A model that never finishes loading, since its tokenizer is a pipe that nobody writes to."""
    folder = shutil.copytree(target, tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    os.mkfifo(folder / "tokenizer.json")
    return folder


def end(server, *signals):
    """Returns its status. The kernel may give a signal to any thread, so this picks the last."""
    thread = psutil.Process(server.process.pid).threads()[-1].id
    try:
        for number in signals:
            os.kill(thread, number)
        status = server.ended(20)
    finally:
        server.process.kill()
    assert "Traceback" not in server.log
    return status


@pytest.mark.parametrize("signals", [(SIGINT, SIGTERM), (SIGTERM,)])
def test_serve_ends_while_its_children_start(stuck, signals):
    with Server("serve", "--model", stuck, *PORTS, wait=False) as server:
        launcher = psutil.Process(server.process.pid)
        wait_until(lambda: launcher.children() and launcher.status() == psutil.STATUS_SLEEPING)
        children = launcher.children()
        assert end(server, *signals) == 0
    assert not any(child.is_running() for child in children)


@pytest.mark.parametrize("command", ["serve", "gateway", "draft", "verify"])
def test_sigint_ends_a_command_that_is_still_importing(stuck, command):
    ports = {"serve": PORTS, "gateway": [*PORTS, "--verifier=:0"]}.get(command, ["--port=0"])
    with Server(command, "--model", stuck, *ports, wait=False) as server:
        process = psutil.Process(server.process.pid)
        wait_until(lambda: any("cygrpc" in region.path for region in process.memory_maps()))
        assert end(server, SIGINT) in (0, -SIGINT)


def test_a_gateway_ends_while_it_waits_for_a_verifier(target):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        flags = ["--model", target, "--verifier", f"127.0.0.1:{silent.getsockname()[1]}", *PORTS]
        with Server("gateway", *flags, wait=False) as server:
            silent.settimeout(60)
            with silent.accept()[0]:
                assert end(server, SIGTERM, SIGINT, SIGINT, SIGTERM) == 0
