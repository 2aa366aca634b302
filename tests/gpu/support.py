from contextlib import contextmanager

import torch

from seedspec.model.files import ModelFiles
from seedspec.workers.sampling import Sampling
from seedspec_engine.backends.cuda.batch import Batch, Layout, runs_of
from seedspec_engine.backends.cuda.leases import Lease
from seedspec_engine.backends.interface import Segment
from seedspec_engine.models import open_model
from seedspec_engine.program.adapter import Adapter, LowRank
from seedspec_engine.program.ops import Embed, Linear
from tests.support import models
from tests.support.tokenizers import VOCAB_SIZE

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
TOKENS = torch.randint(VOCAB_SIZE, (400,), generator=torch.Generator().manual_seed(0)).tolist()
# Its logprobs show every token's penalty.
PENALIZED = Sampling(
    seed=1,
    logprobs=0,
    sampled_logprobs=True,
    presence_penalty=0.3,
    frequency_penalty=0.7,
    repetition_penalty=1.3,
)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_close(ours, exact, dtype=torch.float32):
    """To within a few roundings to `dtype`, at the scale of the largest value."""
    limit = max(2 * torch.finfo(dtype).eps, 1e-5) * float(exact.abs().max())
    torch.testing.assert_close(ours.cpu().double(), exact.double(), atol=limit, rtol=0)


def assert_same_bits(one, other):
    assert torch.equal(*(each.cpu().contiguous().view(torch.uint8) for each in (one, other)))


def batch_of(device, layout: Layout, spans):
    """From (start, length, block table) and perhaps some leaves, for each segment."""
    runs, tables = [], torch.zeros(len(spans), layout.table_pages, dtype=torch.int32)
    for row, (start, length, table, *leaves) in enumerate(spans):
        lease = Lease()
        lease.row, tables[row, : len(table)] = row, torch.tensor(table)
        segment = Segment([0] * length, start, table, 0, Sampling(0), leaves=leaves)
        runs += runs_of(segment, lease)
    bucket, array = layout.lay_out(runs)
    return Batch.views(device.upload(array), bucket, tables.view(1, -1).to(device.location))[0]


def padded(rows, batch):
    """On the batch's device, with NaNs for its padding."""
    filler = rows.new_full((len(batch.tokens) - len(rows), *rows.shape[1:]), torch.nan)
    return torch.cat([rows, filler]).to(batch.tokens.device)


def saved(built, folder, dtype):
    return open_model(ModelFiles.locate(models.save(built, folder, dtype)), VOCAB_SIZE)


def adapter_for(model, seed, dtype=torch.float32, every=1):
    """Terms of several ranks on each module of the `Linear` and `Embed` ops, or of `every` n-th."""

    def terms_of(index, op):
        (weight,), first = op.weights, 0
        is_table = isinstance(op, Embed)
        for size in [it.outputs for it in weight.modules[1:] and weight.modules] or [op.width]:
            rank, key = 1 + (seed + index + first) % 7, 1000 * seed + index + first
            down = normal(*(weight.outputs, rank) if is_table else (rank, weight.inputs), seed=key)
            yield LowRank(first, down.to(dtype), normal(size, rank, seed=key + 1).to(dtype), 0.02)
            first += size

    listed = (
        [it for it in enumerate(program.ops) if isinstance(it[1], Embed | Linear)][::every]
        for program in model.programs()
    )
    return Adapter(*({index: [*terms_of(index, op)] for index, op in each} for each in listed))


def output_bits(output):
    return repr((output.scores, output.picks, output.leaves, output.hidden_states.tolist()))


@contextmanager
def one_wait(device, monkeypatch):
    """On a GPU, PyTorch also raises if any of its operators waits."""
    waits, wait = [], device.wait
    watch = torch.cuda.set_sync_debug_mode if torch.cuda.is_available() else lambda _: None

    def counted():
        watch("default")
        waits.append(wait())

    monkeypatch.setattr(device, "wait", counted)
    watch("error")
    try:
        yield
    finally:
        watch("default")
    assert len(waits) == 1
