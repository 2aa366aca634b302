"""The backend interface over the extension. A step is one native call, made without the GIL."""

from collections.abc import Sequence
from itertools import starmap

import torch

from seedspec.sampling import Proposal, Sampling
from seedspec.types import TokenLogprobs, TopLogprob
from seedspec_engine.backends.cpu import _native
from seedspec_engine.backends.cpu.packing import (
    native_dtype,
    native_mixing,
    pack_model,
    pack_stages,
)
from seedspec_engine.backends.cpu.paths import choose_path
from seedspec_engine.backends.interface import (
    NO_TOKEN,
    Backend,
    Pick,
    PickContext,
    Platform,
    Segment,
    SegmentOutput,
    SpeculatorBackend,
    Stem,
)
from seedspec_engine.models.description import Model
from seedspec_engine.models.speculator import Speculator


class CpuPlatform(Platform):
    family = "native-cpu"
    page_size = _native.PAGE_SIZE

    def __init__(self, threads: int) -> None:
        self._path, self._threads = choose_path(), threads
        self.description = f"native {self._path} kernels"

    def page_bytes(self, model: Model) -> int:
        shape = model.architecture
        return _native.page_bytes(
            native_dtype(model.dtype), shape.num_layers, shape.num_kv_heads, shape.head_dim
        )

    def load(self, model: Model, num_pages: int) -> Backend:
        decoder = _native.Decoder(pack_model(model), self._path, self._threads, num_pages)
        return CpuBackend(decoder, model.architecture.hidden_size)

    def load_speculator(self, speculator: Speculator) -> SpeculatorBackend:
        stages, mixing = pack_stages(speculator), native_mixing(speculator)
        return CpuSpeculator(_native.Speculator(stages, mixing, self._path, self._threads))


class CpuBackend(Backend):
    def __init__(self, decoder: _native.Decoder, hidden_size: int) -> None:
        self._decoder = decoder
        self._hidden_size = hidden_size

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


class CpuSpeculator(SpeculatorBackend):
    def __init__(self, speculator: _native.Speculator) -> None:
        self._speculator = speculator

    def speculate(self, stems: Sequence[Stem], num_stages: int) -> list[list[Pick]]:
        results = self._speculator.speculate(list(map(_native_stem, stems)), num_stages)
        return [
            [read_pick(pick, stem.sampling) for pick in picks]
            for stem, picks in zip(stems, results, strict=True)
        ]


def _native_stem(stem: Stem) -> _native.Stem:
    return _native.Stem(
        stem.hidden_state.numpy(),
        stem.token,
        stem.position,
        native_sampling(stem.sampling, stem.context),
        native_edits(stem.sampling, stem.context),
    )


def _native_segment(segment: Segment) -> _native.Segment:
    return _native.Segment(
        segment.tokens,
        segment.start,
        segment.block_table,
        segment.num_picks,
        native_sampling(segment.sampling, segment.context),
        native_edits(segment.sampling, segment.context),
        list(map(native_proposal, segment.context.proposals)),
        segment.scored_tokens,
        segment.forked_page,
    )


def native_proposal(proposal: Proposal) -> _native.Proposal:
    return _native.Proposal(proposal.token, proposal.support, proposal.logprobs)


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
        context.stream,
    )


def read_pick(pick: _native.Pick, sampling: Sampling) -> Pick:
    if pick.token == _native.NO_TOKEN:
        return Pick(NO_TOKEN)
    logprobs = None
    if sampling.logprobs is not None:
        top = tuple(starmap(TopLogprob, pick.top_logprobs))
        logprobs = TokenLogprobs(pick.token, pick.logprob, top)
    return Pick(pick.token, logprobs, pick.confidence, pick.runner_up, pick.runner_up_confidence)
