import pytest

from tests.policies.conftest import shelf  # noqa: F401 - a fixture
from tests.support.http import Http


@pytest.fixture
def http(front):
    return Http(front.url)
