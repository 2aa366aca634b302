"""The backend interface in fp32. It keeps nothing in slots."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate

import torch
from torch import Tensor

from seedspec.workers.paging import first_page_seen
from seedspec_engine.backends.interface import Backend, LeafRow, PickContext, Segment, SegmentOutput
from seedspec_engine.backends.reference import exact
from seedspec_engine.backends.reference.interpreter import Interpreter
from seedspec_engine.backends.reference.sampler import pick, score
from seedspec_engine.models.model import Model

PAGE_SIZE = 16
_HEAD_ROWS = 16  # whose logits exist at once


class ReferenceBackend(Backend):
    def __init__(
        self, model: Model, matmul: exact.Matmul, beside: "ReferenceBackend | None" = None
    ) -> None:
        read, heads = cache(model.read), model.heads
        self._body, self._head = (Interpreter(it, read, matmul) for it in (model.body, model.head))
        self._vocab_size, self._groups = model.vocab_size, model.kv_groups
        # Each token has its keys, and then its values.
        self._page_shape = (self._groups.size, PAGE_SIZE, 2, heads.num_kv_heads, heads.head_dim)
        self._pages: dict[int, Tensor] = beside._pages if beside else {}  # made on first use

    def discard_pages(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._pages.pop(page, None)

    def step(
        self, segments: Sequence[Segment], *, hidden_states: bool = False
    ) -> list[SegmentOutput]:
        if not segments:
            return []
        outputs = self._run([_with_whole_history(segment) for segment in segments], hidden_states)
        for segment, output in zip(segments, outputs, strict=True):
            if segment.leaves:
                own = [self._segment_of(segment, leaf) for leaf in segment.leaves]
                leaves = self._run(own, hidden_states)
                output.leaves = [leaf.picks[0] for leaf in leaves]
                states = [it.hidden_states for it in (output, *leaves)]
                if hidden_states:
                    output.hidden_states = torch.cat([it for it in states if it is not None])
        return outputs

    def _segment_of(self, segment: Segment, leaf: LeafRow) -> Segment:
        """Copies the leaf's pages, and returns the leaf as a segment of its own."""
        shared = leaf.position // PAGE_SIZE * len(self._groups)
        for entry, page in enumerate(leaf.pages, shared):
            self._pages[page] = self._page(segment.block_table[entry]).clone()
        history = _with_whole_history(segment).context.history[: leaf.position]
        context = PickContext([*history, leaf.token], segment.context.prompt_length)
        table = [*segment.block_table[:shared], *leaf.pages]
        own = Segment([leaf.token], leaf.position, table, 1, segment.sampling, context)
        return replace(own, adapter=segment.adapter)

    def _run(self, segments: Sequence[Segment], hidden_states: bool) -> list[SegmentOutput]:
        lengths = [len(segment.tokens) for segment in segments]
        tokens = torch.tensor([token for segment in segments for token in segment.tokens])
        positions = torch.cat([s.start + torch.arange(len(s.tokens)) for s in segments])

        adapted = [
            (slice(end - len(segment.tokens), end), segment.adapter.body)
            for segment, end in zip(segments, accumulate(lengths), strict=True)
            if segment.adapter
        ]
        x = self._body.run(None, tokens, positions, partial(self._store, segments), adapted)
        parts = zip(segments, x.split(lengths), strict=True)
        return [self._run_head(segment, rows, hidden_states) for segment, rows in parts]

    def _run_head(self, segment: Segment, rows: Tensor, hidden_states: bool) -> SegmentOutput:
        sampling, num_scored = segment.sampling, len(segment.scored_tokens)
        first_pick = len(rows) - segment.num_picks
        states = rows[first_pick - num_scored :]
        adapted = [(slice(None), segment.adapter.head)] if segment.adapter else []
        blocks = (self._head.run(it, adapted=adapted) for it in states.split(_HEAD_ROWS) if len(it))
        logits = (row[: self._vocab_size] for block in blocks for row in block)
        scores = [score(next(logits), token, sampling) for token in segment.scored_tokens]
        picks = [
            pick(row, sampling, segment.context, index, segment.start + first_pick + index + 1)
            for index, row in enumerate(logits)
        ]
        return SegmentOutput(picks, scores, states[num_scored:] if hidden_states else None)

    def _store(self, segments: Sequence[Segment], layer: int, entries: Tensor) -> list[Tensor]:
        """Writes the rows' keys and values. Returns them as a `Store` does."""
        pasts: list[Tensor] = []
        groups, place = self._groups, self._groups.places[layer]
        for segment, own in zip(
            segments, entries.split([len(it.tokens) for it in segments]), strict=True
        ):
            first = first_page_seen(segment.start, groups.windows[place.group], PAGE_SIZE)
            seen = segment.block_table[place.group :: len(groups)][first:]
            pages = [self._page(page)[place.layer] for page in seen]
            start = segment.start - first * PAGE_SIZE
            for at, entry in enumerate(own, start):
                pages[at // PAGE_SIZE][at % PAGE_SIZE] = entry
            whole = torch.cat(pages)
            pasts += (whole[: start + row + 1] for row in range(len(own)))
        return pasts

    def _page(self, page: int) -> Tensor:
        if page not in self._pages:
            self._pages[page] = torch.empty(self._page_shape)
        return self._pages[page]


def _with_whole_history(segment: Segment) -> Segment:
    """Returns the segment with its own tokens in its history, so that each pick finds its past."""
    history = [*segment.context.history[: segment.start], *segment.tokens]
    return replace(segment, context=replace(segment.context, history=history))
