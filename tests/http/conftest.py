import pytest

from tests.support.http import Http


@pytest.fixture
def http(front):
    return Http(front.url)
