"""The backend interface over the extension. A step is one native call, made without the GIL."""

from collections.abc import Sequence

import torch

from seedspec.protocol import Sampling
from seedspec.types import TokenLogprobs, TopLogprob
from seedspec_engine.backends.cpu import _native
from seedspec_engine.backends.cpu.packing import native_dtype, pack_model
from seedspec_engine.backends.cpu.paths import choose_path
from seedspec_engine.backends.interface import NO_TOKEN, Backend, Pick, Segment, SegmentOutput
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
        batch = [
            _native.Segment(
                s.tokens, s.start, s.block_table, s.num_picks, native_sampling(s.sampling)
            )
            for s in segments
        ]
        result = self._decoder.step(batch, hidden_states)
        picks = result.picks
        states = None
        if hidden_states:
            states = torch.tensor(result.hidden_states).view(len(picks), self._hidden_size)

        outputs, first = [], 0
        for segment in segments:
            rows = slice(first, first + segment.num_picks)
            own = [read_pick(pick, segment.sampling) for pick in picks[rows]]
            outputs.append(SegmentOutput(own, None if states is None else states[rows]))
            first = rows.stop
        return outputs

    def discard_pages(self, pages: Sequence[int]) -> None:
        self._decoder.discard_pages(pages)


def native_sampling(sampling: Sampling) -> _native.Sampling:
    return _native.Sampling(
        sampling.seed,
        sampling.choice,
        sampling.temperature,
        sampling.top_k,
        sampling.top_p,
        sampling.min_p,
        -1 if sampling.logprobs is None else sampling.logprobs,
    )


def read_pick(pick: _native.Pick, sampling: Sampling) -> Pick:
    if pick.token == _native.NO_TOKEN:
        return Pick(NO_TOKEN)
    if sampling.logprobs is None:
        return Pick(pick.token)
    top = tuple(map(TopLogprob._make, pick.top_logprobs))
    return Pick(pick.token, TokenLogprobs(pick.token, pick.logprob, top))
