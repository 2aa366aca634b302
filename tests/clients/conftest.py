"""Outside clients, unpatched, against `seedspec serve`. `make check-clients` runs these."""

import pytest

from tests.clients.harness import SMOLLM2, Environment, serving


@pytest.fixture(scope="session")
def smollm2():
    """The URL of SmolLM2, under its hub name and with a template for tools."""
    with serving(SMOLLM2, "--chat-template=smollm2-tools", "--seed-scope=prompt") as url:
        yield url


@pytest.fixture
def environment(tmp_path):
    """Gives a client's Environment by name, to run in the test's own folder."""
    return lambda name: Environment(name, tmp_path)
