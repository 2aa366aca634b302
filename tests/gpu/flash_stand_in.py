"""A stand-in for flash-attn's paged varlen call. test_flash.py holds it to the package's source."""

import inspect
import sys
from itertools import pairwise
from types import SimpleNamespace

import torch

PAGE_MULTIPLE = 256


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    *,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    block_table=None,
):
    assert q.dtype == k.dtype == v.dtype != torch.float32
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == block_table.dtype == torch.int32
    assert len(cu_seqlens_q) == len(cu_seqlens_k) == len(block_table) + 1
    assert block_table.is_contiguous()
    assert k.shape[1] % PAGE_MULTIPLE == 0
    assert max_seqlen_q > 1, "it would split the keys by a rule that depends on the batch"
    assert causal
    out, group = torch.full_like(q, torch.nan), q.shape[1] // k.shape[2]
    spans = zip(
        pairwise(cu_seqlens_q.tolist()), cu_seqlens_k.diff().tolist(), block_table, strict=True
    )
    for (first, end), length, table in spans:
        assert end - first <= max_seqlen_q
        assert length <= max_seqlen_k
        keys, values = (
            it[table].flatten(0, 1).double().repeat_interleave(group, 1) for it in (k, v)
        )
        for row in range(first, end):
            own = length - (end - row)  # the last query is at the last key
            seen = slice(max(own - window_size[0], 0) if window_size[0] >= 0 else 0, own + 1)
            scores = (keys[seen] * q[row]).sum(2) * softmax_scale
            out[row] = (scores.softmax(0)[..., None] * values[seen]).sum(0)
    return out


PARAMETERS = inspect.signature(flash_attn_varlen_func).parameters


def install(monkeypatch, varlen=flash_attn_varlen_func):
    package = SimpleNamespace(
        flash_attn_varlen_func=varlen, __version__="0.stand-in", __spec__=None
    )
    monkeypatch.setitem(sys.modules, "flash_attn", package)
