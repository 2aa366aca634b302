"""The card that the job runs on. Without one, the host stands in for it."""

import importlib.metadata
import os
import platform
import time

import torch

_COPIES = 20


def describe() -> dict[str, object]:
    return {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "transformers": importlib.metadata.version("transformers"),
    }


def measure_bandwidth() -> float:
    """Returns the bytes a second that a copy reads and writes, at the best of three tries."""
    is_gpu = torch.cuda.is_available()
    size = 1 << 30 if is_gpu else 1 << 22  # far more than a card's cache
    buffers = torch.ones(2, size // 4, device="cuda" if is_gpu else "cpu")
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(_COPIES):
            buffers[1].copy_(buffers[0])
        buffers[1, 0].item()  # waits for the card
        seconds.append(time.perf_counter() - start)
    del buffers
    torch.cuda.empty_cache()
    return 2 * size * _COPIES / min(seconds)
