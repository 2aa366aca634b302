"""Queues the sampling of rows of logits, and later reads the picks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import triton
from torch import Tensor

from seedspec.sampling import Proposal, Sampling
from seedspec.types import TokenLogprobs, TopLogprob
from seedspec_engine.backends.cuda.device import Device
from seedspec_engine.backends.cuda.edits import Edits
from seedspec_engine.backends.cuda.kernels import UNFUSED, ranking, settings
from seedspec_engine.backends.cuda.kernels.logprobs import report
from seedspec_engine.backends.cuda.kernels.matmul import empty_rows
from seedspec_engine.backends.cuda.kernels.pick import pick
from seedspec_engine.backends.interface import NO_TOKEN, Pick, PickContext

HEAD_ROWS = 256  # whose logits exist at once


@dataclass(frozen=True, slots=True)
class Row:
    sampling: Sampling
    context: PickContext
    index: int  # among its segment's picks
    position: int  # of the token that it picks
    scored_token: int | None = None  # if it picks none

    @property
    def proposal(self) -> Proposal | None:
        proposals = self.context.proposals
        return proposals[self.index] if 0 <= self.index < len(proposals) else None

    def settings(self) -> list[int]:
        action, token = settings.PICK, 0
        if self.scored_token is not None:
            action, token = settings.SCORE, self.scored_token
        elif proposal := self.proposal:
            action, token = settings.JUDGE, proposal.token
        return settings.line(self.sampling, self.context, self.position, action, token)


@dataclass(frozen=True)
class Sampled:
    """Picks on their way to the host."""

    rows: Sequence[Row]
    tokens: Tensor  # on the device
    picked: list[Tensor]
    reported: list[Tensor]

    def read(self) -> list[Pick]:
        """Once the device has been waited for."""
        picks = []
        columns = zip(self.rows, *(each.tolist() for each in self.picked), strict=True)
        for index, (row, token, runner_up, (confidence, second)) in enumerate(columns):
            is_reported = token != NO_TOKEN and row.sampling.logprobs is not None
            logprobs = self._logprobs(index, token) if is_reported else None
            picks.append(Pick(token, logprobs, confidence, runner_up, second))
        return picks

    def _logprobs(self, index: int, token: int) -> TokenLogprobs:
        own, ranks, values = (each[index] for each in self.reported)
        top = tuple(
            TopLogprob(~rank & ranking.ID_MASK.value, value)
            for rank, value in sorted(
                zip(ranks.tolist(), values.tolist(), strict=True), reverse=True
            )
            if rank != ranking.NO_RANK.value
        )
        return TokenLogprobs(token, float(own), top)


class Sampler:
    """For up to HEAD_ROWS rows. `width` is that of their logits, padding included."""

    def __init__(self, rows: Sequence[Row], vocab_size: int, width: int, device: Device) -> None:
        self._rows, self._device, self._width = rows, device, width
        self._sizes = width, vocab_size, min(max(triton.next_power_of_2(vocab_size), 512), 4096)
        self._table = device.upload(np.array([row.settings() for row in rows], np.int64))
        self._edits = Edits(vocab_size, width, device)
        for number, row in enumerate(rows):
            if row.scored_token is None:
                self._edits.add(number, row.sampling, row.context, row.index, row.position)
        asked = [row.sampling.logprobs for row in rows if row.sampling.logprobs is not None]
        self._top_width = max(min(max(asked), vocab_size), 1) if asked else 0

    def sample(self, raw: Tensor, ahead: int = 0) -> Sampled:
        """From fp32 logits, at `ahead` positions past the rows' own."""
        count, edited = len(self._rows), self._edits.apply(raw)
        tokens = raw.new_empty(count, dtype=torch.int32)
        floors = raw.new_empty(count, dtype=torch.int64)
        picked = [tokens, torch.full_like(tokens, NO_TOKEN), raw.new_zeros(count, 2)]
        pick[count,](
            *(raw, edited, self._draft_logprobs(raw), self._table, tokens, floors, *picked[1:]),
            *(ahead, *self._sizes),
            num_warps=16,
            **UNFUSED,
        )
        reported = []
        if self._top_width:
            top_ranks = floors.new_full((count, self._top_width), ranking.NO_RANK.value)
            reported = [raw.new_empty(count), top_ranks, raw.new_zeros(top_ranks.shape)]
            report[count,](
                *(raw, edited, self._table, tokens, floors, *reported),
                *(self._top_width, *self._sizes),
                num_warps=16,
                **UNFUSED,
            )
        download = self._device.download
        return Sampled(self._rows, tokens, [*map(download, picked)], [*map(download, reported)])

    def _draft_logprobs(self, logits: Tensor) -> Tensor:
        places: list[int] = []
        logprobs: list[float] = []
        for number, row in enumerate(self._rows):
            if proposal := row.proposal:
                places += [number * self._width + token for token in proposal.support]
                logprobs += proposal.logprobs
        if not any(row.proposal for row in self._rows):
            return logits  # which the kernel then does not read
        dense = empty_rows(len(logits), self._width, logits.device).fill_(-torch.inf)
        upload = self._device.upload
        if places:
            values = upload(np.array(logprobs, np.float32))
            dense.view(-1).index_copy_(0, upload(np.array(places, np.int64)), values)
        return dense
