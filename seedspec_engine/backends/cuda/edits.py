"""Bias, penalties and masks: steps 1 to 4 of the pick in docs/sampling.md."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seedspec.sampling import Sampling
from seedspec_engine.backends.cuda.device import Device
from seedspec_engine.backends.cuda.kernels.masks import apply_masks
from seedspec_engine.backends.cuda.kernels.matmul import empty_rows
from seedspec_engine.backends.interface import PickContext


class Edits:
    """The host lists the logits that change. PyTorch's elementwise arithmetic changes them, since
    it is correctly rounded whatever the batch.
    """

    def __init__(self, vocab_size: int, width: int, device: Device) -> None:
        self._vocab_size, self._width, self._device = vocab_size, width, device
        self._places: list[NDArray[np.int64]] = []
        self._amounts: list[NDArray[np.float32]] = []  # bias, repetition, frequency and presence
        self._masks: dict[int, NDArray[np.uint32]] = {}

    def add(
        self, row: int, sampling: Sampling, context: PickContext, index: int, position: int
    ) -> None:
        if context.masks is not None:
            self._masks[row] = context.masks[index]
        if not (sampling.logit_bias or context.history):
            return
        history = np.array(context.history[:position], np.int64)
        biased = np.array([token for token, _ in sampling.logit_bias], np.int64)
        tokens, owners = np.unique(np.concatenate([history, biased]), return_inverse=True)
        seen, replied = owners[: len(history)], owners[context.prompt_length : len(history)]
        counts = np.bincount(replied, minlength=len(tokens)).astype(np.float32)

        amounts = np.zeros((4, len(tokens)), np.float32)
        amounts[0, owners[len(history) :]] = [amount for _, amount in sampling.logit_bias]
        amounts[1] = 1
        amounts[1, seen] = sampling.repetition_penalty
        amounts[2] = counts * np.float32(sampling.frequency_penalty)
        amounts[3, replied] = sampling.presence_penalty
        self._places.append(row * self._width + tokens)
        self._amounts.append(amounts)

    def apply(self, raw: Tensor) -> Tensor:
        """Leaves `raw` as it is."""
        if not (self._places or self._masks):
            return raw
        edited = empty_rows(len(raw), self._width, raw.device).copy_(raw)
        upload = self._device.upload
        if self._places:
            places = upload(np.concatenate(self._places))
            bias, repetition, frequency, presence = upload(np.concatenate(self._amounts, axis=1))
            logits = raw.view(-1).index_select(0, places) + bias
            logits = torch.where(logits > 0, logits / repetition, logits * repetition)
            edited.view(-1).index_copy_(0, places, logits - frequency - presence)
        if self._masks:
            masks = np.stack([*self._masks.values()]).view(np.int32)
            rows = np.array([*self._masks], np.int64)
            apply_masks(edited, upload(rows), upload(masks), self._vocab_size)
        return edited
