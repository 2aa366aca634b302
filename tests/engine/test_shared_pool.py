"""Two bases on one KV pool, on the native backend."""

import psutil
import pytest
import torch

from seedspec.model.files import ModelFiles
from seedspec.workers.sampling import Sampling
from seedspec_engine.backends.cpu.backend import CpuPlatform
from seedspec_engine.backends.interface import Segment
from seedspec_engine.models import open_model
from tests.support import models
from tests.support.accuracy import TOKENS
from tests.support.services import wait_until
from tests.support.tokenizers import VOCAB_SIZE

SAMPLING = Sampling(seed=0, logprobs=2)
PROMPT = Segment(TOKENS[:20], 0, [3, 1], 0, SAMPLING)
NEXT = Segment(TOKENS[20:21], 20, [3, 1], 1, SAMPLING)


def opened(network, folder, dtype=torch.bfloat16):
    return open_model(ModelFiles.locate(models.save(network, folder, dtype)), VOCAB_SIZE)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return opened(models.llama(), tmp_path_factory.mktemp("pool"))


def test_the_pool_is_shared_as_it_is_and_outlives_its_first_backend(model):
    platform = CpuPlatform(1)
    first = platform.load(model, 4)
    first.step([PROMPT])
    expected = first.step([NEXT])
    second = platform.load_beside(model, 4, first)
    del first
    assert second.step([NEXT]) == expected
    platform.load_beside(model, 4, second).discard_pages([3])
    assert second.step([NEXT]) != expected


@pytest.mark.parametrize(
    ("config", "dtype", "num_pages"),
    [
        ({}, torch.bfloat16, 5),
        ({}, torch.float32, 4),
        ({"num_hidden_layers": 3}, torch.bfloat16, 4),
        ({"num_hidden_layers": 4, "num_key_value_heads": 1}, torch.bfloat16, 4),
        ({"head_dim": 22}, torch.bfloat16, 4),
    ],
)
def test_a_pool_with_other_pages_is_refused(model, tmp_path, config, dtype, num_pages):
    platform, other = CpuPlatform(1), opened(models.llama(**config), tmp_path, dtype)
    with pytest.raises(ValueError, match="other pages"):
        platform.load_beside(other, num_pages, platform.load(model, 4))


def test_a_dropped_backend_leaves_no_weights_or_threads_with_the_other(tmp_path):
    model = opened(models.llama(intermediate_size=20_000), tmp_path, torch.float32)
    platform, process = CpuPlatform(3), psutil.Process()
    before = {thread.id for thread in process.threads()}
    first = platform.load(model, 4)
    first.step([PROMPT])
    helpers = {thread.id for thread in process.threads()} - before
    second, expected = platform.load_beside(model, 4, first), first.step([NEXT])
    with_both, ids = process.memory_info().rss, {thread.id for thread in process.threads()}
    del first
    assert with_both - process.memory_info().rss > 0.95 * model.num_bytes
    wait_until(lambda: len(helpers & ids - {thread.id for thread in process.threads()}) >= 2)
    assert second.step([NEXT]) == expected
