import os

# As in the workers. PyTorch reads it on import, and its idle threads would otherwise spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Only tests/gpu uses a GPU, and it says so.
os.environ["SEEDSPEC_DEVICE"] = "cpu"
