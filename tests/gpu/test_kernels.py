"""The decoder's kernels: each against the reference, and each row's bits alone and in a batch."""

from dataclasses import replace

import pytest
import torch

from seedspec_engine.backends.cuda.batch import Layout
from seedspec_engine.backends.cuda.kernels import matmul, rowwise
from seedspec_engine.backends.cuda.kernels.kv import KvPages, rotate_and_store
from seedspec_engine.backends.cuda.kernels.matmul import Matrix, operand_dtype, tiles_for
from seedspec_engine.backends.cuda.tuning import Tuning
from seedspec_engine.backends.interface import Branch
from seedspec_engine.backends.reference import ops
from seedspec_engine.backends.reference.rope import turns_per_token
from seedspec_engine.models.description import Activation, Linear, Norm
from seedspec_engine.models.int8 import quantize
from seedspec_engine.models.llama import Llama
from seedspec_engine.models.speculator import SpeculatorShape
from tests.gpu.support import DTYPES, assert_close, assert_same_bits, batch_of, normal, padded
from tests.support.models import LLAMA


def check_rows(device, kernel, *inputs):
    """Returns the whole batch's result, once some smaller batches have given the same bits."""
    whole = kernel(*(each.to(device.location, copy=True) for each in inputs))
    for rows in (slice(0, 1), slice(-1, None), slice(1, 34)):
        part = kernel(*(each[rows].to(device.location, copy=True) for each in inputs))
        assert_same_bits(part, whole[rows])
    return whole


def tiles_of(launches):
    return [(it["TILE_ROWS"], it["TILE_OUTPUTS"]) for it in launches["_matmul"]]


@pytest.mark.parametrize("dtype", [*DTYPES, torch.int8], ids=str)
@pytest.mark.parametrize(("outputs", "inputs", "biased"), [(45, 300, True), (64, 256, False)])
def test_matmul_and_look_up(device, outputs, inputs, biased, dtype, launches):
    weight, bias = normal(outputs, inputs), normal(outputs) if biased else None
    is_int8 = dtype == torch.int8
    linear = quantize(Linear(weight, bias)) if is_int8 else Linear(weight.to(dtype), bias)
    matrix = Matrix.of(linear, device.location, Tuning())
    x = normal(131, inputs, seed=1).to(operand_dtype(dtype))
    assert_close(check_rows(device, matrix.apply, x), ops.apply(linear, x.float(), ops.linear))
    decoding, middle, prefill = (tile[:2] for tile in tiles_for(dtype, outputs))
    assert tiles_of(launches) == [prefill, decoding, decoding, middle]
    indices = torch.tensor([44, 0, -1, 17], dtype=torch.int32)
    assert_same_bits(check_rows(device, matrix.look_up, indices), linear.rows(indices.clamp(min=0)))


def test_matmul_with_wide_tiles(device, launches, monkeypatch):
    monkeypatch.setattr(matmul, "WIDE_OUTPUTS", 200)
    linear, x = Linear(normal(262, 70).bfloat16()), normal(3, 70).bfloat16()
    matrix = Matrix.of(linear, device.location, Tuning(tile_limits=(1, 2)))
    whole = matrix.apply(x.to(device.location))
    assert_close(whole, ops.apply(linear, x.float(), ops.linear))
    for first in (1, 2):
        assert_same_bits(matrix.apply(x[first:].to(device.location, copy=True)), whole[first:])
    assert tiles_of(launches) == [(128, 128), (64, 128), (32, 64)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("center", [False, True])
def test_norm(device, center, dtype):
    norm = Norm(normal(300, seed=1), normal(300, seed=2) if center else None)
    hidden, delta = normal(5, 300) + 1, normal(5, 300, seed=3)

    def kernel(own, added):
        summed = own + added
        on_device = rowwise.norm_on(device.location, norm)
        out = rowwise.add_and_normalize(own, added, on_device, 0.1, center, dtype)
        assert_same_bits(own, summed)
        return out

    x = hidden + delta
    exact = ops.unit_rms(x - center * x.mean(1, keepdim=True), 0.1) * norm.weight
    assert_close(
        check_rows(device, kernel, hidden, delta), exact + (norm.bias if center else 0), dtype
    )


@pytest.mark.parametrize("activation", Activation)
def test_activations(device, activation):
    x = 4 * normal(3, 2200)
    x[0, :2] = torch.tensor([-200, 200])
    gate, up = x.chunk(2, dim=1)
    gelu = torch.nn.functional.gelu(x, approximate="tanh")
    exact = gate * ops.sigmoid(gate) * up if activation is Activation.SILU_GATED else gelu
    assert_close(check_rows(device, lambda it: rowwise.activate(it, activation, x.dtype), x), exact)


def test_a_speculators_mixing(device):
    shape = SpeculatorShape(9, 9, 100, 4, tied=False, scale_input=False)
    norm = Norm(normal(100), normal(100, seed=1))
    projected = normal(3, 100, seed=2)
    embedded = normal(3, 100, seed=3)
    mixed = shape.state_weight * projected + shape.token_weight * embedded
    on_device = rowwise.norm_on(device.location, norm)
    ours = check_rows(
        device,
        lambda *rows: rowwise.mix(*rows, on_device, shape, torch.float32),
        projected,
        embedded,
    )
    assert_close(ours, ops.gelu(ops.unit_rms(mixed, 1e-6) * norm.weight + norm.bias))


SHAPE = Llama.describe(LLAMA)  # 6 heads and 2 KV heads of 24


def store(device, qkv, spans, dtype=torch.float32, norms=None, shape=SHAPE):
    """Returns the rows' queries, and the keys and values of 4 pages, by slot."""
    batch = batch_of(device, Layout(16, 8, 9000), spans)
    size = (4, 16, shape.num_kv_heads, shape.head_dim)
    pages = KvPages(*(torch.zeros(size, dtype=dtype, device=device.location) for _ in range(2)))
    turns = turns_per_token(shape.rope, shape.head_dim).to(device.location) if shape.rope else None
    norms = None if norms is None else norms.to(device.location)
    queries = rotate_and_store(padded(qkv.flatten(1), batch), norms, turns, batch, pages, shape)
    return queries[: len(qkv)].cpu(), *(each.flatten(0, 1).cpu() for each in pages)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("norms", [None, normal(2, 24)], ids=["plain", "norms"])
def test_rope_and_kv_writes(device, norms, dtype):
    qkv, far = normal(5, 10, 24), 131_070
    table = [0] * (far // 16) + [3, 1]
    queries, keys, values = store(device, qkv, [(0, 2, [2]), (far, 3, table)], dtype, norms)
    slots, positions = [32, 33, 62, 63, 16], torch.tensor([0, 1, far, far + 1, far + 2])

    heads = qkv[:, :8]
    if norms is not None:
        heads = ops.unit_rms(heads, SHAPE.norm_eps) * norms[[0] * 6 + [1] * 2]
    cos, sin = ops.cos_sin(positions[:, None, None] * turns_per_token(SHAPE.rope, 24))
    a, b = heads.chunk(2, dim=2)
    rotated = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2)
    assert_close(torch.cat([queries, keys[slots]], dim=1), rotated, dtype)
    assert_same_bits(values[slots], qkv[:, 8:].to(dtype))
    assert values.flatten(1).any(1).sum() == keys.flatten(1).any(1).sum() == 5

    lone_queries, lone_keys, _ = store(device, qkv[4:], [(far + 2, 1, table)], dtype, norms)
    assert_same_bits(lone_queries, queries[4:])
    assert_same_bits(lone_keys[16], keys[16])


def test_kv_writes_without_rope_at_an_odd_head_size(device):
    qkv = normal(1, 10, 7)
    queries, keys, values = store(
        device, qkv, [(0, 1, [0])], shape=replace(SHAPE, rope=None, head_dim=7)
    )
    assert_same_bits(torch.cat([queries, keys[:1], values[:1]], dim=1), qkv)


def test_a_branch_copies_the_tokens_before_it_as_they_are_written(device):
    _, keys, values = store(device, normal(5, 10, 24), [(16, 4, [0, 2], Branch(19, 0, 1))])
    for stored in (keys, values):
        assert_same_bits(stored[16:19], stored[32:35])
        assert stored[19].all()
        assert not torch.equal(stored[19], stored[35])
        assert not stored[20:32].any()


def test_a_value_that_overflows_is_stored_as_a_nan_key(device):
    qkv = normal(1, 10, 24)
    qkv[0, 9, 20] = 1e6
    _, keys, values = store(device, qkv, [(0, 1, [0])], torch.float16)
    assert values.isfinite().all()
    assert keys[0].isnan().any(1).tolist() == [False, True]
