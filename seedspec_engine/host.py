"""The cores and memory that this process may use, inside a container or not."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def default_threads() -> int:
    """One for each physical core. A core's second thread adds no bandwidth or FMA units."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    match _cgroup_words("cpu.max"):
        case [quota, period] if quota != "max":
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def available_memory() -> int:
    """In bytes, counting file cache that the kernel can drop."""
    available: int = psutil.virtual_memory().available
    match _cgroup_words("memory.max"), _cgroup_words("memory.stat"):
        case [limit], stat if limit != "max" and "anon" in stat:
            return min(available, int(limit) - int(stat[stat.index("anon") + 1]))
    return available


def _cgroup_words(filename: str) -> list[str]:
    try:
        return (_CGROUP / filename).read_text().split()
    except OSError:
        return []
