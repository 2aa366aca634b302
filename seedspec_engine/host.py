"""The cores and memory that this process may use, inside a container or not."""

import ctypes
import math
import os
import socket
from pathlib import Path

import psutil

from seedspec.workers.processors import Processors

_CGROUP = Path("/sys/fs/cgroup")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def default_threads() -> int:
    """Returns the number of physical cores.

    A core's second thread adds no bandwidth or FMA units.
    """
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1, len(_cpus())]
    match _words(_CGROUP / "cpu.max"):
        case [quota, period] if quota != "max":
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def processors(threads: int, gpu: str) -> Processors:
    machine = _words(_BOOT_ID) or [socket.gethostname()]
    return Processors(machine[0], _cpus(), default_threads(), threads, gpu)


def available_memory() -> int:
    """Returns the bytes that are free, counting file cache that the kernel can drop."""
    available: int = psutil.virtual_memory().available
    match _words(_CGROUP / "memory.max"), _words(_CGROUP / "memory.stat"):
        case [limit], stat if limit != "max" and "anon" in stat:
            return min(available, int(limit) - int(stat[stat.index("anon") + 1]))
    return available


def release_freed_memory() -> None:
    """Gives the system the heap's free pages. glibc keeps any that lie below a block in use."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # no other C library has it
        trim(0)


def _cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
