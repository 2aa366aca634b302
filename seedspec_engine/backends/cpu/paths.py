"""Which instruction set the kernels use."""

import logging
import os

from seedspec.errors import StartupError
from seedspec_engine.backends.cpu import _native

logger = logging.getLogger(__name__)

PATHS = ("avx512", "avx2", "generic")


def choose_path() -> str:
    """The one that SEEDSPEC_CPU_ISA forces, or else the fastest.

    All paths share one fingerprint, so a path is used only after it has given the portable path's
    bits on this very CPU, as this compiler built it.
    """
    supported = _native.supported_paths()
    if forced := os.environ.get("SEEDSPEC_CPU_ISA"):
        if forced not in PATHS:
            raise StartupError(f"SEEDSPEC_CPU_ISA is {forced!r}, not one of {', '.join(PATHS)}")
        if forced not in supported:
            raise StartupError(
                f"SEEDSPEC_CPU_ISA is {forced}, but this CPU runs only {', '.join(supported)}"
            )
        if not _native.matches_generic(forced):
            raise StartupError(f"the {forced} path does not give the portable path's bits here")
        return forced
    for path in supported[:-1]:
        if _native.matches_generic(path):
            return path
        logger.warning("not using the %s path: it does not give the portable path's bits", path)
    return "generic"
