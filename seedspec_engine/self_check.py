"""What a worker proves of its kernels, on its own hardware and model, before it serves.

Rows must have the same bits alone, in a batch and in chunks, and be close to the reference
backend's. Each check raises SelfCheckError.
"""

import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, pairwise

import numpy as np
import torch

from seedspec.errors import StartupError, one_line
from seedspec.paging import pages_for
from seedspec.sampling import Sampling
from seedspec_engine.backends.interface import (
    Backend,
    Pick,
    PickContext,
    Platform,
    Segment,
    SegmentOutput,
    SpeculatorBackend,
    Stem,
)
from seedspec_engine.backends.reference.platform import QuickReference
from seedspec_engine.models.description import Model
from seedspec_engine.models.excerpt import Excerpt
from seedspec_engine.models.speculator import Speculator

logger = logging.getLogger(__name__)

_PICKS = 4
_NEIGHBOURS = (3, 1)  # their lengths
_TRUNCATING = Sampling(seed=-7, temperature=0.9, top_k=300, top_p=0.95, logprobs=3)
# So hot that the noise alone decides: equal tokens then mean the same Philox stream.
_NOISY = Sampling(seed=-7, choice=1, temperature=1e6, logprobs=0)

# Relative errors. A faulty kernel's are near 1; docs/running.md has those of sound ones.
_FP32_TOLERANCE = 1e-3
_TOLERANCE = 0.1


class SelfCheckError(StartupError):
    def __init__(self, platform: Platform, finding: str) -> None:
        super().__init__(f"the self-check of {platform.description} failed: {finding}")


@contextmanager
def reporting(platform: Platform) -> Iterator[None]:
    """Kernels that are compiled on first use, or are another package's, may fail in any way."""
    try:
        yield
    except (StartupError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise SelfCheckError(platform, f"{type(error).__name__}: {one_line(error)}") from error


def first_sound(platforms: Sequence[Platform], model: Model) -> Platform:
    """The first that passes `check_kernels`. Only the last one's failure is an error."""
    platform, *others = platforms
    try:
        with reporting(platform):
            check_kernels(platform, model)
        return platform
    except StartupError as error:
        if not others:
            raise
        logger.warning("not using %s: %s", platform.description, str(error))
    return first_sound(others, model)


def check_kernels(platform: Platform, model: Model) -> float:
    """On one of the model's layers. Returns the error.

    The rows that are compared lie on both sides of the end of a page, and of a block of keys.
    """
    excerpt = Excerpt(model)
    length = min(max(64, platform.page_size) + 2, model.architecture.context_length)
    tokens, num_pages = _some_tokens(model, length), 2 + len(_NEIGHBOURS) + length // 16
    backend = platform.load(excerpt, num_pages)
    _check_invariance(platform, backend, tokens, num_pages)

    picks = min(_PICKS, length)
    masks = np.full((picks, -(-model.vocab_size // 32)), 0x55555555, np.uint32)
    segment = Segment(tokens, 0, range(num_pages), picks, _NOISY, PickContext(masks=masks))
    (ours,) = backend.step([segment], hidden_states=True)
    del backend
    (theirs,) = QuickReference().load(excerpt, num_pages).step([segment], hidden_states=True)
    _require_finite(model.checkpoint.name, theirs.picks)
    assert ours.hidden_states is not None
    assert theirs.hidden_states is not None
    states = _relative_error(ours.hidden_states, theirs.hidden_states)
    _require_close(platform, excerpt.dtype, "hidden states", states)
    return max(states, _compare_picks(platform, excerpt.dtype, ours.picks, theirs.picks))


def check_backend(platform: Platform, backend: Backend, model: Model, num_pages: int) -> None:
    """A few rows through the whole model, in the pool that will serve. It must still be unused."""
    tokens = _some_tokens(model, min(_PICKS + 1, model.architecture.context_length))
    _check_invariance(platform, backend, tokens, num_pages)
    backend.discard_pages(range(min(num_pages, 1 + len(_NEIGHBOURS))))


def check_speculator(
    platform: Platform, backend: SpeculatorBackend, speculator: Speculator
) -> float:
    """The reference runs only the first stage. Returns the error."""
    shape, generator = speculator.shape, torch.Generator().manual_seed(0)
    stems = [
        Stem(state, shape.vocab_size * index // _PICKS, 9 + index, _TRUNCATING)
        for index, state in enumerate(torch.randn(_PICKS, shape.hidden_size, generator=generator))
    ]
    batched = backend.speculate(stems, speculator.num_stages)
    if repr(batched[-1:]) != repr(backend.speculate(stems[-1:], speculator.num_stages)):
        raise SelfCheckError(platform, "a row has other bits in a batch than alone")

    noisy = [replace(stem, sampling=_NOISY) for stem in stems[-2:]]
    reference = QuickReference().load_speculator(replace(speculator, last_stage=0))
    ours, theirs = ([*chain(*each.speculate(noisy, 1))] for each in (backend, reference))
    _require_finite(speculator.checkpoint.name, theirs)
    return _compare_picks(platform, speculator.dtype, ours, theirs)


def _check_invariance(
    platform: Platform, backend: Backend, tokens: Sequence[int], num_pages: int
) -> None:
    """The last rows of `tokens`: alone; behind neighbours, in other pages; and in chunks."""
    length, picks = len(tokens), min(_PICKS, len(tokens))
    own = range(pages_for(length, platform.page_size))
    whole = Segment(tokens, 0, own, picks, _TRUNCATING)
    expected = _bits(backend.step([whole], hidden_states=True))

    spare = range(len(own), num_pages)
    neighbours = [
        Segment(tokens[-count:], 0, [page], 1, _NOISY)
        for count, page in zip(_NEIGHBOURS, spare, strict=False)
    ]
    moved = replace(whole, block_table=own[::-1])
    if _bits(backend.step([*neighbours, moved], hidden_states=True)[-1:]) != expected:
        raise SelfCheckError(platform, "a row has other bits in a batch than alone")

    first_pick, outputs = length - picks, []
    for start, end in pairwise(sorted({0, first_pick // 3, first_pick, length - 1, length})):
        wanted = end - start if start >= first_pick else 0
        chunk = replace(whole, tokens=tokens[start:end], start=start, num_picks=wanted)
        outputs += backend.step([chunk], hidden_states=True)
    if _bits(outputs) != expected:
        raise SelfCheckError(platform, "a row has other bits in chunks than whole")


def _some_tokens(model: Model, count: int) -> list[int]:
    return random.Random(0).choices(range(model.vocab_size), k=count)


def _bits(outputs: Sequence[SegmentOutput]) -> str:
    """A float's repr round-trips, and a NaN's equals itself."""
    picks = [pick for output in outputs for pick in output.picks]
    states = [
        row.tolist() for it in outputs if it.hidden_states is not None for row in it.hidden_states
    ]
    return repr((picks, states))


def _require_finite(model: str, reference: Sequence[Pick]) -> None:
    if not all(pick.logprobs for pick in reference):
        raise StartupError(f"model {model!r} gives logits that are not finite: check its weights")


def _compare_picks(
    platform: Platform, dtype: torch.dtype, ours: Sequence[Pick], theirs: Sequence[Pick]
) -> float:
    if not all(pick.logprobs for pick in ours):
        raise SelfCheckError(platform, "its logits are not finite, and the reference's are")
    if [pick.token for pick in ours] != [pick.token for pick in theirs]:
        raise SelfCheckError(platform, "its noise picks other tokens than the reference's")
    error = _relative_error(
        *(
            torch.tensor([it.logprobs.logprob for it in picks if it.logprobs])
            for picks in (ours, theirs)
        )
    )
    _require_close(platform, dtype, "logprobs", error)
    return error


def _relative_error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return float((ours.double() - theirs).norm() / theirs.double().norm().clamp(min=1.0))


def _require_close(platform: Platform, dtype: torch.dtype, what: str, error: float) -> None:
    tolerance = _FP32_TOLERANCE if dtype == torch.float32 else _TOLERANCE
    if not error <= tolerance:
        raise SelfCheckError(
            platform,
            f"its {what} are {error:.1%} from the reference's, and {tolerance:.1%} is the limit",
        )
