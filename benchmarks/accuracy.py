"""How far seedspec's distributions are from transformers' in fp32, beside transformers' own bf16.

python -m benchmarks.accuracy MODEL [--gguf FILE]
"""

import gc
import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import typer
from torch import Tensor
from transformers import AutoModelForCausalLM

from seedspec.model.files import ModelFiles
from seedspec.model.vocabulary import Vocabulary
from seedspec.workers.sampling import Sampling
from seedspec_engine.backends.interface import Segment
from seedspec_engine.engine import Engine
from seedspec_engine.loading import EngineConfig, load_engine

TEXT = """\
The ferry left at 6:40, ten minutes late, and by then the harbour was already hidden in fog. Its \
captain had made the crossing some nine thousand times, and wrote down the wind every morning.

Q: A tank holds 240 litres and leaks 15 an hour. When is it half empty?
A: Half is 120 litres, and 120 / 15 = 8, so after eight hours.

def median(values):
    ordered = sorted(values)
    return ordered[len(ordered) // 2]

Le train pour Lyon part à huit heures.
"""


def our_logprobs(engine: Engine, tokens: Sequence[int]) -> Tensor:
    """Returns the logprobs that a request would get after each token, as [tokens, vocab]."""
    vocab_size = engine.info.vocab_size
    sampling = Sampling(seed=0, temperature=0, logprobs=vocab_size)
    table = range(engine.info.paging.table_size(len(tokens)))
    logprobs = torch.empty(len(tokens), vocab_size)
    gc.disable()  # it would spend most of the time on these millions of tuples
    try:
        for position, token in enumerate(tokens):
            (output,) = engine.backend.step([Segment([token], position, table, 1, sampling)])
            assert output.picks[0].logprobs
            ids, values, _ = zip(*output.picks[0].logprobs.top, strict=True)
            logprobs[position, torch.tensor(ids)] = torch.tensor(values)
    finally:
        gc.enable()
    return logprobs


def their_logprobs(
    model: str, tokens: Sequence[int], dtype: torch.dtype, vocab_size: int | None = None
) -> Tensor:
    """Returns transformers' logprobs, without the rows from `vocab_size` on, which are padding."""
    with torch.inference_mode():
        # Its grouped matmul refuses experts of odd sizes.
        loaded = AutoModelForCausalLM.from_pretrained(
            model, dtype=dtype, experts_implementation="eager"
        )
        logits: Tensor = loaded(torch.tensor([tokens])).logits[0]
    return logits[:, :vocab_size].double().log_softmax(-1)


def gguf_logprobs(path: Path, tokens: Sequence[int]) -> Tensor:
    """Returns llama.cpp's logprobs. It needs llama-cpp-python."""
    loaded = importlib.import_module("llama_cpp").Llama(str(path), logits_all=True, verbose=False)
    loaded.eval(tokens)
    return torch.tensor(loaded.scores[: len(tokens)]).log_softmax(-1)


def mean_kl(truth: Tensor, other: Tensor) -> float:
    """Returns the mean KL divergence, in nats.

    Normalising again in fp64 keeps fp32's rounding from swamping a small divergence.
    """
    return float((truth.exp() * (truth - other.double().log_softmax(-1))).sum(-1).mean())


@dataclass(frozen=True)
class Divergence:
    num_tokens: int
    ours: float
    ours_int8: float | None
    transformers_bf16: float
    gguf: float | None


def measure(model: str, with_int8: bool = False, gguf: Path | None = None) -> Divergence:
    vocabulary = Vocabulary.load(ModelFiles.locate(model))
    tokens = vocabulary.tokenizer.encode(TEXT).ids
    truth, rounded = (
        their_logprobs(model, tokens, dtype, vocabulary.size)
        for dtype in (torch.float32, torch.bfloat16)
    )

    def ours(quantize: str) -> float:
        config = EngineConfig(model, kv_cache_tokens=1024, max_model_len=1024, quantize=quantize)
        return mean_kl(truth, our_logprobs(load_engine(config, 0), tokens))

    return Divergence(
        num_tokens=len(tokens),
        ours=ours("none"),
        ours_int8=ours("int8") if with_int8 else None,
        transformers_bf16=mean_kl(truth, rounded),
        gguf=mean_kl(truth, gguf_logprobs(gguf, tokens)) if gguf else None,
    )


def main(model: str, gguf: Path | None = None) -> None:
    print(measure(model, with_int8=True, gguf=gguf))


if __name__ == "__main__":
    typer.run(main)
