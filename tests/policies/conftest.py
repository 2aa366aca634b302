from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.policies.support import Shelf


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    return Shelf(tmp_path_factory.mktemp("policies"))


@pytest.fixture
def updatable(services, shelf):
    """Services that take updates from the shelf."""
    return services.allow_updates(shelf.root)


@pytest.fixture
def pool():
    """For calls that wait. One that never ends fails its test, and does not hang it."""
    threads = ThreadPoolExecutor(2)
    yield threads
    threads.shutdown(wait=False)
