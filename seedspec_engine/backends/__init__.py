"""The backends, and the choice between them."""

import importlib
import logging

from seedspec.errors import StartupError, one_line
from seedspec_engine.backends.interface import Backend
from seedspec_engine.backends.reference.backend import ReferenceBackend

logger = logging.getLogger(__name__)


def select_backend(name: str) -> type[Backend]:
    """`name` is "native", "reference", or "auto" for the native one if it was built."""
    if name == "reference":
        return ReferenceBackend
    try:
        importlib.import_module("seedspec_engine.backends.cpu._native")
    except ImportError as error:
        problem = (
            f"the native kernels are missing ({one_line(error)}); "
            "install a C++ compiler, then reinstall seedspec"
        )
        if name == "native":
            raise StartupError(problem) from error
        logger.warning(
            "%s. Using the reference backend: it is far slower, and has its own fingerprint",
            problem,
        )
        return ReferenceBackend

    from seedspec_engine.backends.cpu.backend import CpuBackend

    return CpuBackend
