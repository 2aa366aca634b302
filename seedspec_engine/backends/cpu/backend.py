"""The backend interface over the extension. A step is one native call, made without the GIL."""

from collections.abc import Sequence
from itertools import starmap

import torch

from seedspec.protocol import Sampling
from seedspec.types import TokenLogprobs, TopLogprob
from seedspec_engine.backends.cpu import _native
from seedspec_engine.backends.cpu.packing import native_dtype, pack_model
from seedspec_engine.backends.cpu.paths import choose_path
from seedspec_engine.backends.interface import (
    NO_TOKEN,
    Backend,
    Pick,
    PickContext,
    Segment,
    SegmentOutput,
)
from seedspec_engine.models.description import Model


class CpuBackend(Backend):
    family = "native-cpu"
    page_size = _native.PAGE_SIZE

    def __init__(self, model: Model, num_pages: int, threads: int) -> None:
        path = choose_path()
        self.description = f"native {path} kernels"
        self._hidden_size = model.architecture.hidden_size
        self._decoder = _native.Decoder(pack_model(model), path, threads, num_pages)

    @classmethod
    def page_bytes(cls, model: Model) -> int:
        shape = model.architecture
        return _native.page_bytes(
            native_dtype(model), shape.num_layers, shape.num_kv_heads, shape.head_dim
        )

    def step(
        self, segments: Sequence[Segment], *, hidden_states: bool = False
    ) -> list[SegmentOutput]:
        result = self._decoder.step(list(map(_native_segment, segments)), hidden_states)
        picks = result.picks
        states = None
        if hidden_states:
            states = torch.tensor(result.hidden_states).view(len(picks), self._hidden_size)

        outputs, end = [], 0
        for segment in segments:
            scoring = slice(end, end + len(segment.scored_tokens))
            picking = slice(scoring.stop, end := scoring.stop + segment.num_picks)
            outputs.append(
                SegmentOutput(
                    [read_pick(pick, segment.sampling) for pick in picks[picking]],
                    [read_pick(pick, segment.sampling) for pick in picks[scoring]],
                    None if states is None else states[picking],
                )
            )
        return outputs

    def discard_pages(self, pages: Sequence[int]) -> None:
        self._decoder.discard_pages(pages)


def _native_segment(segment: Segment) -> _native.Segment:
    return _native.Segment(
        segment.tokens,
        segment.start,
        segment.block_table,
        segment.num_picks,
        native_sampling(segment.sampling, segment.context),
        native_edits(segment.sampling, segment.context),
        segment.scored_tokens,
        segment.forked_page,
    )


def native_edits(sampling: Sampling, context: PickContext) -> _native.LogitEdits:
    return _native.LogitEdits(
        sampling.logit_bias,
        sampling.repetition_penalty,
        sampling.frequency_penalty,
        sampling.presence_penalty,
        context.prompt_length,
        context.history,
        context.masks,
    )


def native_sampling(sampling: Sampling, context: PickContext) -> _native.Sampling:
    return _native.Sampling(
        sampling.seed,
        sampling.choice,
        sampling.temperature,
        sampling.top_k,
        sampling.top_p,
        sampling.min_p,
        -1 if sampling.logprobs is None else sampling.logprobs,
        sampling.sampled_logprobs,
        context.with_confidence,
    )


def read_pick(pick: _native.Pick, sampling: Sampling) -> Pick:
    if pick.token == _native.NO_TOKEN:
        return Pick(NO_TOKEN)
    logprobs = None
    if sampling.logprobs is not None:
        top = tuple(starmap(TopLogprob, pick.top_logprobs))
        logprobs = TokenLogprobs(pick.token, pick.logprob, top)
    return Pick(pick.token, logprobs, pick.confidence, pick.runner_up, pick.runner_up_confidence)
