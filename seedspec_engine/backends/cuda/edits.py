"""Bias, penalties and masks: steps 1 to 4 of the pick in docs/sampling.md."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from seedspec.workers.sampling import Sampling
from seedspec_engine.backends.cuda.counts import Counts
from seedspec_engine.backends.cuda.device import Device
from seedspec_engine.backends.cuda.kernels import edits as kernels
from seedspec_engine.backends.cuda.kernels.masks import apply_masks
from seedspec_engine.backends.cuda.kernels.matmul import empty_rows
from seedspec_engine.backends.cuda.rows import Row

_NO_EDITS = (0,) * kernels.WIDTH.value


class Edits:
    """What changes some rows' logits, on the device. Making it brings their counts up to date."""

    def __init__(self, rows: Sequence[Row], counts: Counts, device: Device) -> None:
        self._counts, self._lists, self._masks = counts, [], []
        pasts = dict.fromkeys(row.past for row in rows if row.past)
        if pasts or any(row.sampling.logit_bias for row in rows):
            counts.update(pasts)
            self._lists = [device.upload(np.array(it, np.int32)) for it in list_edits(rows)]
        masks = {
            number: row.context.masks[row.index]
            for number, row in enumerate(rows)
            if row.context.masks is not None and row.scored_token is None
        }
        if masks:
            bits = np.stack([*masks.values()]).view(np.int32)
            self._masks = [device.upload(np.array([*masks], np.int64)), device.upload(bits)]

    def apply(self, raw: Tensor) -> Tensor:
        """Returns the edited logits, and leaves `raw` as it is."""
        if self._lists:
            edited = bias_and_penalize(raw, self._lists[0], self._lists[1], self._counts)
        else:
            edited = _copy(raw) if self._masks else raw
        if self._masks:
            apply_masks(edited, self._masks[0], self._masks[1], self._counts.replied.shape[1])
        return edited


def list_edits(rows: Sequence[Row], room: int = 0) -> tuple[list[int], list[int]]:
    """Returns the table and the list of kernels/edits.py, for rows whose pasts have been counted.
    Each row's recent tokens are followed by `room` for more.
    """
    table: list[int] = []
    lists = [0]  # so that it has an address
    sampling, shared = None, list[int]()
    for row in rows:
        if row.scored_token is not None or not (row.past or row.sampling.logit_bias):
            table += _NO_EDITS
            continue
        if row.sampling is not sampling:
            sampling, shared = row.sampling, _list_sampling(row.sampling, lists)
        table += shared
        if past := row.past:
            num_prompted = max(past.context.prompt_length - past.length, 0)
            table += (1 + past.tally.row, len(lists), len(row.recent), num_prompted)
            lists += (*row.recent, *[0] * room)
        else:
            table += (0, 0, 0, 0)
    return table, lists


def bias_and_penalize(raw: Tensor, table: Tensor, lists: Tensor, counts: Counts) -> Tensor:
    edited = _copy(raw)
    kernels.add_biases(raw, edited, table, lists)
    kernels.penalize(edited, table, lists, counts.replied, counts.prompted)
    return edited


def _list_sampling(sampling: Sampling, lists: list[int]) -> list[int]:
    """Appends its biases to `lists`, and returns the first columns of its rows' lines."""
    reals = [sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty]
    reals += [amount for _, amount in sampling.logit_bias]
    bits = np.array(reals, np.float32).view(np.int32).tolist()
    columns = [len(lists), len(sampling.logit_bias), *bits[:3]]
    lists += [token for token, _ in sampling.logit_bias] + bits[3:]
    return columns


def _copy(logits: Tensor) -> Tensor:
    return empty_rows(len(logits), logits.shape[1], logits.device).copy_(logits)
