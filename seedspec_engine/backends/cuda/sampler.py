"""Queues the sampling of rows of logits, and later reads the picks."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from seedspec.types import TokenLogprobs, TopLogprob
from seedspec_engine.backends.cuda.counts import Counts
from seedspec_engine.backends.cuda.device import Device
from seedspec_engine.backends.cuda.edits import Edits
from seedspec_engine.backends.cuda.kernels import UNFUSED, ranking, settings
from seedspec_engine.backends.cuda.kernels.logprobs import report
from seedspec_engine.backends.cuda.kernels.matmul import empty_rows
from seedspec_engine.backends.cuda.kernels.pick import pick
from seedspec_engine.backends.cuda.kernels.support import mark_supports
from seedspec_engine.backends.cuda.rows import Row
from seedspec_engine.backends.interface import NO_TOKEN, Pick

_PICK, _JUDGE, _SCORE = (it.value for it in (settings.PICK, settings.JUDGE, settings.SCORE))


class Picked(NamedTuple):
    """The sampling kernels' results, on the device."""

    tokens: Tensor
    runners_up: Tensor
    confidences: Tensor  # [rows, 2]: the token's, and the runner-up's
    reported: Sequence[Tensor]  # if asked: the token's logprob, and the top ranks and logprobs
    floors: Tensor  # of the ranks that could have been picked


class Sampled:
    """Picks on their way to the host. `picked` may have more rows, which are padding."""

    def __init__(self, rows: Sequence[Row], picked: Picked, device: Device) -> None:
        self.rows, self.picked = rows, picked
        self._columns = [*map(device.download, picked[:3])]
        self._reported = [*map(device.download, picked.reported)]
        self._supports: dict[int, Tensor] = {}  # by row, as bits

    def add_supports(self, numbers: Sequence[int], marks: Tensor) -> None:
        """Gives some rows' picks their supports, from marks on their way to the host."""
        self._supports = dict(zip(numbers, marks, strict=True))

    def read(self) -> list[Pick]:
        """Returns the picks, once the device has been waited for."""
        picks = []
        columns = zip(self.rows, *(each.tolist() for each in self._columns), strict=False)
        for index, (row, token, runner_up, (confidence, second)) in enumerate(columns):
            is_reported = token != NO_TOKEN and row.sampling.logprobs is not None
            logprobs = self._logprobs(index, token) if is_reported else None
            picks.append(Pick(token, logprobs, confidence, runner_up, second))
        for index, marks in self._supports.items():
            if picks[index].token != NO_TOKEN:
                bits = np.unpackbits(marks.numpy(), bitorder="little").view(np.bool_)
                picks[index].support = array("I", np.flatnonzero(bits).astype(np.uint32).tobytes())
        return picks

    def _logprobs(self, index: int, token: int) -> TokenLogprobs:
        own, ranks, values = (each[index] for each in self._reported)
        top = tuple(
            TopLogprob(~rank & ranking.ID_MASK.value, value)
            for rank, value in sorted(
                zip(ranks.tolist(), values.tolist(), strict=True), reverse=True
            )
            if rank != ranking.NO_RANK.value
        )
        return TokenLogprobs(token, float(own), top)


class Sampler:
    """Picks or scores the tokens of up to HEAD_ROWS rows."""

    def __init__(self, rows: Sequence[Row], counts: Counts, device: Device) -> None:
        self._rows, self._device, self._vocab_size = rows, device, counts.replied.shape[1]
        self._table = device.upload(np.array(list_settings(rows), np.int64))
        self._edits = Edits(rows, counts, device)
        asked = [row.sampling.logprobs for row in rows if row.sampling.logprobs is not None]
        self._top_width = max(min(max(asked), self._vocab_size), 1) if asked else 0
        self._supported = [
            number
            for number, row in enumerate(rows)
            if row.sampling.with_support and row.scored_token is None
        ]

    def sample(self, raw: Tensor, ahead: int = 0) -> Sampled:
        """Queues the picks from fp32 logits, which may be padded, at `ahead` positions past the
        rows' own.
        """
        logits = raw, self._edits.apply(raw), self._draft_logprobs(raw)
        picked = queue_picks(logits, self._table, self._vocab_size, self._top_width, ahead)
        sampled = Sampled(self._rows, picked, self._device)
        if self._supported:
            numbers = self._device.upload(np.array(self._supported, np.int64))
            marks = mark_supports(logits[1], picked.floors, numbers, self._vocab_size)
            sampled.add_supports(self._supported, self._device.download(marks))
        return sampled

    def _draft_logprobs(self, logits: Tensor) -> Tensor:
        if not any(row.context.proposals for row in self._rows):
            return logits  # which the kernel then does not read
        width, places, logprobs = logits.shape[1], list[int](), list[float]()
        for number, row in enumerate(self._rows):
            if proposal := row.proposal:
                places += [number * width + token for token in proposal.support]
                logprobs.extend(proposal.logprobs)
        dense = empty_rows(len(logits), width, logits.device).fill_(-torch.inf)
        upload = self._device.upload
        if places:
            values = upload(np.array(logprobs, np.float32))
            dense.view(-1).index_copy_(0, upload(np.array(places, np.int64)), values)
        return dense


def list_settings(rows: Sequence[Row]) -> list[int]:
    """Returns the table of kernels/settings.py."""
    table: list[int] = []
    sampling, shared = None, list[int]()
    for row in rows:
        context = row.context
        if row.scored_token is not None:
            table += (_SCORE, row.scored_token, row.position, context.stream, False)
            table += settings.columns_of(row.sampling, is_score=True)
            continue
        if context.proposals and (proposal := row.proposal):
            table += (_JUDGE, proposal.token, row.position, context.stream, False)
        else:
            table += (_PICK, 0, row.position, context.stream, context.with_confidence)
        if row.sampling is not sampling:
            sampling, shared = row.sampling, settings.columns_of(row.sampling, is_score=False)
        table += shared
    return table


def queue_picks(
    logits: tuple[Tensor, Tensor, Tensor],
    table: Tensor,
    vocab_size: int,
    top_width: int,
    ahead: int = 0,
) -> Picked:
    """Queues the picks from the raw logits, the edited ones and the drafts' logprobs.

    A graph can hold it.
    """
    raw, edited, _ = logits
    count, width = raw.shape
    sizes = width, vocab_size, min(max(triton.next_power_of_2(vocab_size), 512), 4096)
    tokens = raw.new_empty(count, dtype=torch.int32)
    floors = raw.new_empty(count, dtype=torch.int64)
    runners_up, confidences = torch.full_like(tokens, NO_TOKEN), raw.new_zeros(count, 2)
    pick[count,](
        *(*logits, table, tokens, floors, runners_up, confidences, ahead, *sizes),
        num_warps=16,
        **UNFUSED,
    )
    reported = []
    if top_width:
        top_ranks = floors.new_full((count, top_width), ranking.NO_RANK.value)
        reported = [raw.new_empty(count), top_ranks, raw.new_zeros(top_ranks.shape)]
        report[count,](
            *(raw, edited, table, tokens, floors, *reported, top_width, *sizes),
            num_warps=16,
            **UNFUSED,
        )
    return Picked(tokens, runners_up, confidences, reported, floors)
