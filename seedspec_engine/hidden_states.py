"""A hidden state as it travels from the verifier to a speculator: little-endian bfloat16."""

import numpy as np
import torch


def encode_state(state: torch.Tensor) -> bytes:
    bits: bytes = state.bfloat16().view(torch.int16).numpy().astype("<i2").tobytes()
    return bits


def decode_state(data: bytes) -> torch.Tensor:
    return (
        torch.from_numpy(np.frombuffer(data, "<i2").astype(np.int16)).view(torch.bfloat16).float()
    )
