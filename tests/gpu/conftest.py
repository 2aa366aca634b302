"""These run on a GPU if there is one, and otherwise in Triton's interpreter.

They need neither the native kernels nor the services' packages, if pytest is given
`--confcutdir tests/gpu`. Only test_serving.py is then skipped.
"""

import importlib.util
from collections import defaultdict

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


@pytest.fixture
def launches(monkeypatch):
    """Each kernel's launches from here on, by its name: its arguments by theirs, and its grid."""
    from triton.runtime.jit import KernelInterface

    launched, bind = defaultdict(list), KernelInterface.__getitem__

    def recording(kernel, grid):
        def launch(*arguments, **options):
            named = zip(kernel.arg_names, arguments, strict=True)
            numbers = {name: value for name, value in named if isinstance(value, int)}
            launched[kernel.fn.__name__].append({**numbers, "grid": grid})
            return bind(kernel, grid)(*arguments, **options)

        return launch

    monkeypatch.setattr(KernelInterface, "__getitem__", recording)
    return launched


@pytest.fixture
def backend(platform, tmp_path):
    """A small model with 8 pages."""
    import torch

    from tests.gpu.support import saved
    from tests.support import models

    return platform.load(saved(models.llama(num_hidden_layers=1), tmp_path, torch.float16), 8)
