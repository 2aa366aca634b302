import torch

from seedspec.model_files import ModelFiles
from seedspec.sampling import Sampling
from seedspec_engine.backends.cuda.batch import Batch, Layout, Piece
from seedspec_engine.backends.interface import Segment
from seedspec_engine.models import open_model
from tests.support import models
from tests.support.tokenizers import VOCAB_SIZE

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
TOKENS = torch.randint(VOCAB_SIZE, (400,), generator=torch.Generator().manual_seed(0)).tolist()


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_close(ours, exact, dtype=torch.float32):
    """To within a few roundings to `dtype`, at the scale of the largest value."""
    limit = max(2 * torch.finfo(dtype).eps, 1e-5) * float(exact.abs().max())
    torch.testing.assert_close(ours.cpu().double(), exact.double(), atol=limit, rtol=0)


def assert_same_bits(one, other):
    assert torch.equal(*(each.cpu().contiguous().view(torch.uint8) for each in (one, other)))


def batch_of(device, layout: Layout, spans):
    """From (start, length, block table) and perhaps a forked page, for each segment."""
    pieces = [
        Piece(
            Segment([0] * length, start, table, 0, Sampling(0), forked_page=next(iter(fork), None)),
            0,
            length,
        )
        for start, length, table, *fork in spans
    ]
    bucket, array = layout.lay_out(pieces)
    buffer = torch.zeros(layout.buffer_size, dtype=torch.int32, device=device.location)
    buffer[: len(array)] = device.upload(array)
    return Batch.view(buffer, bucket)


def padded(rows, batch):
    """On the batch's device, with NaNs for its padding."""
    filler = rows.new_full((len(batch.tokens) - len(rows), *rows.shape[1:]), torch.nan)
    return torch.cat([rows, filler]).to(batch.tokens.device)


def saved(built, folder, dtype):
    return open_model(ModelFiles.locate(models.save(built, folder, dtype)), VOCAB_SIZE)
