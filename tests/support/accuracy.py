"""Compares a backend's logprobs with those of transformers in fp32."""

import torch

from benchmarks.accuracy import our_logprobs, their_logprobs
from tests.support.services import engine
from tests.support.tokenizers import VOCAB_SIZE

BACKENDS = ["native", "reference"]
TOKENS = torch.randint(VOCAB_SIZE, (120,), generator=torch.Generator().manual_seed(0)).tolist()
FP32_ERROR = 2e-4  # in a logprob: two fp32 programs that add in different orders


def largest_error(model, backend, oracle=None, tokens=TOKENS, **options):
    """Returns one for each position."""
    ours = our_logprobs(engine(model, backend=backend, **options), tokens)
    return (ours - their_logprobs(oracle or model, tokens, torch.float32)).abs().amax(1)
