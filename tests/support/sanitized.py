"""A pytest plugin, for `make test-sanitized`: it loads that build of the extension."""

import importlib.util
import os
import sys
from pathlib import Path

from seedspec_engine.backends import cpu

_NAME = f"{cpu.__name__}._native"
(_path,) = Path("build/sanitized/seedspec_engine/backends/cpu").glob("_native*.so")
assert b"__asan_report" in _path.read_bytes()
assert _NAME not in sys.modules
_spec = importlib.util.spec_from_file_location(_NAME, _path)
cpu._native = sys.modules[_NAME] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(cpu._native)
# Children don't load that build, and the grammars' helper limits its memory to less than ASan maps.
del os.environ["LD_PRELOAD"]
