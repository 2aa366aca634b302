"""The CPU paths as test parameters. One that this machine can't run is reported as skipped."""

import pytest
import torch

from seedspec_engine.backends.cpu.paths import PATHS, paths_of

_ATEN_LEVELS = ["default", "avx2", "avx512"]
_ATEN_BEST = torch.backends.cpu.get_cpu_capability().lower()


def _where(runs, value, what):
    reason = f"this machine cannot run {what}"
    return pytest.param(value, marks=pytest.mark.skipif(not runs, reason=reason))


NATIVE_PATHS = [_where(paths_of(path), path, f"the {path} path") for path in PATHS]
ATEN_CAPABILITIES = [
    _where(level == "default" or _ATEN_BEST in _ATEN_LEVELS[index:], level, f"ATen's {level}")
    for index, level in enumerate(_ATEN_LEVELS)
]
