"""The decoder of models/description.py, written out in fp32. It keeps nothing in slots."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from seedspec_engine.backends.interface import Backend, Branch, PickContext, Segment, SegmentOutput
from seedspec_engine.backends.reference import ops
from seedspec_engine.backends.reference.rope import turns_per_token
from seedspec_engine.backends.reference.sampler import pick, score
from seedspec_engine.models.description import Activation, Layer, Model, Norm

PAGE_SIZE = 16
_HEAD_ROWS = 16  # whose logits exist at once


class ReferenceBackend(Backend):
    def __init__(self, model: Model, matmul: ops.Matmul) -> None:
        self._apply = partial(ops.apply, matmul=matmul)
        self._shape = shape = model.architecture
        self._embedding = model.embedding()
        self._head = model.head() or self._embedding
        self._vocab_size = model.vocab_size
        self._positions = model.positions()
        self._layers = [model.layer(index) for index in range(shape.num_layers)]
        self._final_norm = model.final_norm()
        self._turns = turns_per_token(shape.rope, shape.head_dim) if shape.rope else None
        # Each is [layers, page_size, keys and values, kv heads, head_dim], made on first use.
        self._pages: dict[int, Tensor] = {}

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
            if segment.branches:
                forks = [self._fork(segment, branch) for branch in segment.branches]
                leaves = self._run(forks, hidden_states)
                output.branches = [leaf.picks[0] for leaf in leaves]
                states = [it.hidden_states for it in (output, *leaves)]
                if hidden_states:
                    output.hidden_states = torch.cat([it for it in states if it is not None])
        return outputs

    def _fork(self, segment: Segment, branch: Branch) -> Segment:
        """Copies the branch's page, and returns the branch as a segment of its own."""
        shared = branch.position // PAGE_SIZE
        self._pages[branch.page] = self._page(segment.block_table[shared]).clone()
        history = _with_whole_history(segment).context.history[: branch.position]
        context = PickContext([*history, branch.token], segment.context.prompt_length)
        table = [*segment.block_table[:shared], branch.page]
        return Segment([branch.token], branch.position, table, 1, segment.sampling, context)

    def _run(self, segments: Sequence[Segment], hidden_states: bool) -> list[SegmentOutput]:
        lengths = [len(segment.tokens) for segment in segments]
        tokens = torch.tensor([token for segment in segments for token in segment.tokens])
        positions = torch.cat([s.start + torch.arange(len(s.tokens)) for s in segments])

        x = self._embedding.rows(tokens)  # [rows, hidden]
        if self._positions:
            x = x + self._positions.rows(positions)
        for index, layer in enumerate(self._layers):
            qkv = self._apply(layer.qkv, self._normalize(layer.attention_norm, x))
            heads = self._normalize_heads(layer, qkv.view(len(x), -1, self._shape.head_dim))
            heads = self._rotate(heads, positions)
            parts = zip(segments, heads.split(lengths), strict=True)
            attended = torch.cat([self._attend(index, segment, own) for segment, own in parts])
            x = x + self._apply(layer.attention_out, attended)
            inner = self._activate(self._apply(layer.mlp_in, self._normalize(layer.mlp_norm, x)))
            x = x + self._apply(layer.mlp_out, inner)

        parts = zip(segments, x.split(lengths), strict=True)
        return [self._run_head(segment, rows, hidden_states) for segment, rows in parts]

    def _run_head(self, segment: Segment, rows: Tensor, hidden_states: bool) -> SegmentOutput:
        sampling, num_scored = segment.sampling, len(segment.scored_tokens)
        first_pick = len(rows) - segment.num_picks
        states = self._normalize(self._final_norm, rows[first_pick - num_scored :])
        blocks = (
            self._apply(self._head, block) for block in states.split(_HEAD_ROWS) if len(block)
        )
        logits = (row[: self._vocab_size] for block in blocks for row in block)
        scores = [score(next(logits), token, sampling) for token in segment.scored_tokens]
        picks = [
            pick(row, sampling, segment.context, index, segment.start + first_pick + index + 1)
            for index, row in enumerate(logits)
        ]
        return SegmentOutput(picks, scores, states[num_scored:] if hidden_states else None)

    def _normalize(self, norm: Norm, x: Tensor) -> Tensor:
        if self._shape.layer_norm:
            x = x - ops.total(x)[:, None] / x.shape[1]
        x = ops.unit_rms(x, self._shape.norm_eps) * norm.weight
        return x if norm.bias is None else x + norm.bias

    def _normalize_heads(self, layer: Layer, heads: Tensor) -> Tensor:
        if not (layer.query_norm and layer.key_norm):
            return heads
        shape = self._shape
        queries, keys, values = heads.split([shape.num_heads, *[shape.num_kv_heads] * 2], dim=1)
        queries = ops.unit_rms(queries, shape.norm_eps) * layer.query_norm.weight
        keys = ops.unit_rms(keys, shape.norm_eps) * layer.key_norm.weight
        return torch.cat([queries, keys, values], dim=1)

    def _activate(self, x: Tensor) -> Tensor:
        match self._shape.activation:
            case Activation.SILU_GATED:
                gate, up = x.chunk(2, dim=1)
                return gate * ops.sigmoid(gate) * up
            case Activation.GELU_TANH:
                return x * ops.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))

    def _rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        """Applies rope to the queries and keys of [rows, query, key and value heads, head_dim]."""
        if self._turns is None:
            return heads
        cos, sin = ops.cos_sin(positions[:, None, None] * self._turns)
        count = self._shape.num_heads + self._shape.num_kv_heads
        a, b = heads[:, :count].chunk(2, dim=2)
        rotated = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2)
        return torch.cat([rotated, heads[:, count:]], dim=1)

    def _attend(self, layer: int, segment: Segment, heads: Tensor) -> Tensor:
        """Stores one segment's keys and values, and returns [rows, heads * head_dim]."""
        shape = self._shape
        pages = [self._page(page)[layer] for page in segment.block_table]
        new = heads[:, shape.num_heads :].unflatten(1, (2, shape.num_kv_heads))
        for position, entry in enumerate(new, segment.start):
            pages[position // PAGE_SIZE][position % PAGE_SIZE] = entry
        cache = torch.cat(pages).repeat_interleave(shape.num_heads // shape.num_kv_heads, dim=2)

        results, window = [], self._layers[layer].window or len(cache)
        for length, query in enumerate(heads[:, : shape.num_heads], segment.start + 1):
            keys, values = cache[max(length - window, 0) : length].unbind(1)  # [seen, heads, dim]
            scores = ops.total(keys * query).T / math.sqrt(shape.head_dim)  # [heads, seen]
            weights = ops.exp(scores - scores.amax(1, keepdim=True)).float()
            mixed = ops.total(values.permute(1, 2, 0) * weights[:, None])
            results.append((mixed / ops.total(weights)[:, None]).flatten())
        return torch.stack(results)

    def _page(self, page: int) -> Tensor:
        if page not in self._pages:
            shape = self._shape
            self._pages[page] = torch.empty(
                shape.num_layers, PAGE_SIZE, 2, shape.num_kv_heads, shape.head_dim
            )
        return self._pages[page]


def _with_whole_history(segment: Segment) -> Segment:
    """Its history then runs through its own tokens, so that each pick finds all before it."""
    history = [*segment.context.history[: segment.start], *segment.tokens]
    return replace(segment, context=replace(segment.context, history=history))
