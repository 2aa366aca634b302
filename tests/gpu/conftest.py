"""These run on a GPU if there is one, and otherwise in Triton's interpreter.

They need neither the native kernels nor the services' packages, if pytest is given
`--confcutdir tests/gpu`. Only test_serving.py is then skipped.
"""

import importlib.util

import pytest

if importlib.util.find_spec("triton") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def device():
    from seedspec_engine.backends.cuda.platform import open_device

    opened = open_device("auto")
    with opened.current():
        yield opened


@pytest.fixture
def platform(device):
    from seedspec_engine.backends.cuda.attention import TritonAttention
    from seedspec_engine.backends.cuda.platform import CudaPlatform

    return CudaPlatform(device, TritonAttention())
