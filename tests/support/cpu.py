"""The CPU paths as test parameters. One that this machine can't run is reported as skipped."""

import pytest
import torch

from seedspec_engine.backends.cpu.paths import PATHS, paths_of
from tests.support.combinations import case

_ATEN_LEVELS = ["default", "avx2", "avx512"]
_ATEN_BEST = torch.backends.cpu.get_cpu_capability().lower()


def _where(runs, value, what, is_usual=True):
    reason = f"this machine cannot run {what}"
    return case(value, is_usual=is_usual, marks=[pytest.mark.skipif(not runs, reason=reason)])


NATIVE_PATHS = [_where(paths_of(path), path, f"the {path} path") for path in PATHS]
# The tests' own process runs the best, and `make test` compares only the plainest with that.
ATEN_CAPABILITIES = [
    _where(
        level == "default" or _ATEN_BEST in _ATEN_LEVELS[index:],
        level,
        f"ATen's {level}",
        is_usual=level == "default",
    )
    for index, level in enumerate(_ATEN_LEVELS)
]
