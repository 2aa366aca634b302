import os

import torch

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Only tests/gpu uses a GPU, and it says so.
os.environ["SEEDSPEC_DEVICE"] = "cpu"
