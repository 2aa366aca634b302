"""How fast this machine's threads can read memory."""

import ctypes
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

_BYTES = 3 << 30
_PATTERNS = (1, 2, 4, 6)  # interleaved runs for each thread


class Probe:
    def __init__(self, threads: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_name("read.c"), f"{folder}/read.so"
            subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
            self._read_all = ctypes.CDLL(library).read_all
        self._read_all.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
        # NumPy asks for huge pages, as the engine does. The odd size keeps the runs of a thread
        # out of each other's cache sets.
        share = _BYTES // threads // 768 * 768 + 7 * 768
        self._buffers = [np.ones(share, np.uint8) for _ in range(threads)]

    def bytes_per_second(self) -> float:
        """Measures memory bandwidth: that of the best pattern, each as the median of five
        passes.
        """
        return max(float(np.median([self._pass(runs) for _ in range(5)])) for runs in _PATTERNS)

    def _pass(self, runs: int) -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor(len(self._buffers)) as pool:
            for buffer in self._buffers:
                pool.submit(self._read_all, buffer.ctypes.data, buffer.size, runs)
        return sum(buffer.size for buffer in self._buffers) / (time.perf_counter() - start)
