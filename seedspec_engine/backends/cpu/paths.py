"""Which instruction set the kernels use."""

import logging
import os

from seedspec.errors import StartupError
from seedspec_engine.backends.cpu import _native

logger = logging.getLogger(__name__)

# What SEEDSPEC_CPU_ISA may name. A path's own name may add extensions, as "avx512+vnni" does.
PATHS = ("avx512", "avx2", "generic")


def paths_of(isa: str) -> list[str]:
    """Returns the paths that this CPU can run with one of PATHS, fastest first."""
    return [path for path in _native.supported_paths() if path.partition("+")[0] == isa]


def choose_path() -> str:
    """Returns the fastest path, or the fastest of the instruction set that SEEDSPEC_CPU_ISA forces.

    All paths share one fingerprint, so a path is used only after it has given the portable path's
    bits on this very CPU, as this compiler built it.
    """
    paths = _native.supported_paths()
    if forced := os.environ.get("SEEDSPEC_CPU_ISA"):
        if forced not in PATHS:
            raise StartupError(f"SEEDSPEC_CPU_ISA is {forced!r}, not one of {', '.join(PATHS)}")
        if not (paths := paths_of(forced)):
            supported = ", ".join(filter(paths_of, PATHS))
            raise StartupError(f"SEEDSPEC_CPU_ISA is {forced}, but this CPU runs only {supported}")
    for path in paths:
        if path == "generic" or _native.matches_generic(path):
            return path
        logger.warning("not using the %s path: it does not give the portable path's bits", path)
    raise StartupError(f"the {forced} path does not give the portable path's bits here")
