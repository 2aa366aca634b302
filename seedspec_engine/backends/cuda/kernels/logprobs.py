"""The logprobs of picked tokens, and of the likeliest ones."""

import triton
import triton.language as tl

from seedspec_engine.backends.cuda.kernels import ranking, settings


@triton.jit(do_not_specialize=["top_width"])
def report(
    raw_logits: tl.tensor,
    edited_logits: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    floors: tl.tensor,
    logprobs: tl.tensor,
    top_ranks: tl.tensor,  # [rows, top_width], in order of token id; the rest is left as it is
    top_logprobs: tl.tensor,
    top_width: tl.tensor,
    STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    line, token = table + index * settings.WIDTH, tl.load(tokens + index)
    num_top = tl.load(line + settings.NUM_TOP)
    if (num_top < 0) | (token < 0):
        return
    row = raw_logits + index * STRIDE
    floor, temperature = tl.full([], ranking.FINITE_FLOOR, tl.int64), tl.full([], 1.0, tl.float32)
    if tl.load(line + settings.SAMPLED) != 0:
        row, floor = edited_logits + index * STRIDE, tl.load(floors + index)
        temperature = settings.load_real(line + settings.TEMPERATURE)
        temperature = tl.where(temperature > 0.0, temperature, 1.0)

    best, peak = ranking.find_best(row, VOCAB, BLOCK)
    scaling = (peak, temperature)
    log_total = tl.log(ranking.total_weight(row, floor, scaling, VOCAB, BLOCK))
    tl.store(logprobs + index, _logprob(tl.load(row + token), scaling, log_total))
    if num_top == 0:
        return
    floor = ranking.raise_floor(row, floor, best, scaling, num_top, False, VOCAB, BLOCK)
    written = index * top_width
    for first in range(0, VOCAB, BLOCK):
        _, logits, ranks = ranking.load_block(row, first, VOCAB, BLOCK)
        is_top = ranks >= floor
        count = tl.sum(is_top.to(tl.int32))
        if count > 0:
            places = written + tl.cumsum(is_top.to(tl.int32)) - 1
            tl.store(top_ranks + places, ranks, is_top)
            tl.store(top_logprobs + places, _logprob(logits, scaling, log_total), is_top)
        written += count


@triton.jit
def _logprob(logits: tl.tensor, scaling: tl.tuple, log_total: tl.tensor) -> tl.tensor:
    peak, temperature = scaling
    exact = (logits.to(tl.float64) - peak) / temperature - log_total
    return tl.maximum(exact.to(tl.float32), -3.4028234663852886e38)
