"""The backend interface on a GPU. A step queues all of its work, and then waits once."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch

from seedspec_engine.backends.cuda.attention import Attention
from seedspec_engine.backends.cuda.batch import Piece, cut_into_passes
from seedspec_engine.backends.cuda.decoder import Decoder
from seedspec_engine.backends.cuda.device import Device
from seedspec_engine.backends.cuda.sampler import HEAD_ROWS, Row, Sampled, Sampler
from seedspec_engine.backends.interface import Backend, Segment, SegmentOutput
from seedspec_engine.models.description import Model


class CudaBackend(Backend):
    """The layers are a graph. The head's few kernels are not: the host prepares and queues them
    while the layers run.
    """

    def __init__(self, model: Model, num_pages: int, attention: Attention, device: Device) -> None:
        self._shape, self._vocab_size = model.architecture, model.vocab_size
        self._num_pages, self._page_size, self._device = num_pages, attention.page_size, device
        with device.current():
            self._decoder = Decoder(model, num_pages, attention, device)

    def step(
        self, segments: Sequence[Segment], *, hidden_states: bool = False
    ) -> list[SegmentOutput]:
        for segment in segments:
            self._validate(segment)
        device, sampled, states = self._device, [], []
        with device.current():
            for pieces in cut_into_passes(segments):
                normalized, rows = self._decoder.run(pieces), list(_head_rows(pieces))
                for first in range(0, len(rows), HEAD_ROWS):
                    numbers, chunk = zip(*rows[first : first + HEAD_ROWS], strict=True)
                    inputs = normalized.index_select(0, device.upload(np.array(numbers)))
                    sampled.append(self._sample(inputs, chunk))
                    if hidden_states:
                        states.append(device.download(inputs))
            device.wait()

        picks = (pick for each in sampled for pick in each.read())
        all_states = torch.cat(states) if states else torch.empty(0, self._shape.hidden_size)
        outputs, end = [], 0
        for segment in segments:
            scores = list(islice(picks, len(segment.scored_tokens)))
            end += len(scores) + segment.num_picks
            own = all_states[end - segment.num_picks : end] if hidden_states else None
            outputs.append(SegmentOutput(list(islice(picks, segment.num_picks)), scores, own))
        return outputs

    def discard_pages(self, pages: Sequence[int]) -> None:
        """The graphs hold the pool's address, so it keeps its memory."""

    def _sample(self, inputs: torch.Tensor, rows: Sequence[Row]) -> Sampled:
        logits = self._decoder.head.apply(inputs)
        return Sampler(rows, self._vocab_size, logits.shape[1], self._device).sample(logits)

    def _validate(self, segment: Segment) -> None:
        """One stray address would end the CUDA context, and every sequence with it."""
        length, context = len(segment.tokens), segment.context
        room = min(self._shape.context_length, len(segment.block_table) * self._page_size)
        if not 0 <= segment.start < segment.start + length <= room:
            raise ValueError("a segment lies outside its block table or the model's positions")
        if not 0 <= segment.num_picks <= length - len(segment.scored_tokens):
            raise ValueError("a segment has more picks than rows")
        tokens = [*segment.tokens, *segment.scored_tokens, *context.history]
        tokens += [token for token, _ in segment.sampling.logit_bias]
        tokens += [token for proposal in context.proposals for token in proposal.support]
        if not 0 <= min(tokens) <= max(tokens) < self._vocab_size:
            raise ValueError("a token id is out of range")
        pages = [*segment.block_table, segment.forked_page or 0]
        if not 0 <= min(pages) <= max(pages) < self._num_pages:
            raise ValueError("no such KV page")


def _head_rows(pieces: Sequence[Piece]) -> Iterator[tuple[int, Row]]:
    """A pass's rows that score or pick, each with its number."""
    offset = 0
    for piece in pieces:
        segment = piece.segment
        first_pick = len(segment.tokens) - segment.num_picks
        for row in range(max(piece.begin, first_pick - len(segment.scored_tokens)), piece.end):
            index, position = row - first_pick, segment.start + row + 1
            scored = segment.scored_tokens[index] if index < 0 else None
            yield (
                offset + row - piece.begin,
                Row(segment.sampling, segment.context, index, position, scored),
            )
        offset += piece.end - piece.begin
