"""From rows of logits to tokens, a program for each row. docs/sampling.md specifies the rules."""

import triton
import triton.language as tl

from seedspec.workers.sampling import Stream
from seedspec_engine.backends import interface
from seedspec_engine.backends.cuda.kernels import noise, ranking, settings

_NO_TOKEN = tl.constexpr(interface.NO_TOKEN)
_ACCEPT, _RESAMPLE = tl.constexpr(Stream.ACCEPT.value), tl.constexpr(Stream.RESAMPLE.value)


@triton.jit(do_not_specialize=["ahead"])
def pick(
    raw_logits: tl.tensor,
    edited_logits: tl.tensor,
    draft_logprobs: tl.tensor,  # laid out as the logits are; read only by rows that judge
    table: tl.tensor,
    tokens: tl.tensor,
    floors: tl.tensor,  # of the tokens that could have been picked
    runners_up: tl.tensor,
    confidences: tl.tensor,  # [rows, 2]: the token's, and the runner-up's
    ahead: tl.tensor,  # added to each position
    STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, line = edited_logits + index * STRIDE, table + index * settings.WIDTH
    action, given = tl.load(line + settings.ACTION), tl.load(line + settings.TOKEN).to(tl.int32)
    if action == settings.SKIP:
        tl.store(tokens + index, _NO_TOKEN)
        return
    _, raw_peak = ranking.find_best(raw_logits + index * STRIDE, VOCAB, BLOCK)
    best, peak = ranking.find_best(row, VOCAB, BLOCK)
    if not ((tl.abs(raw_peak) < float("inf")) & (tl.abs(peak) < float("inf"))):
        tl.store(tokens + index, _NO_TOKEN)
        return

    temperature = settings.load_real(line + settings.TEMPERATURE)
    scaling, stream = (peak, temperature), tl.load(line + settings.STREAM)
    position = tl.load(line + settings.POSITION) + ahead
    key = (tl.load(line + settings.SEED), position, tl.load(line + settings.CHOICE))
    token, floor, score = ranking.token_of(best), best, tl.zeros([], tl.float64)
    if temperature > 0.0:
        floor = _truncate(row, line, best, scaling, VOCAB, BLOCK)
        if action == settings.JUDGE:
            drafted = draft_logprobs + index * STRIDE
            judged = _judge(row, drafted, given, floor, scaling, key, VOCAB, BLOCK)
            token = tl.where(judged == _NO_TOKEN, token, judged)
        else:
            token, score = _race(row, None, None, floor, scaling, key, stream, VOCAB, BLOCK)
    tl.store(tokens + index, tl.where(action == settings.SCORE, given, token))
    tl.store(floors + index, floor)

    if tl.load(line + settings.RATED) != 0:
        rival, share, total = _rate(row, token, score, floor, scaling, key, stream, VOCAB, BLOCK)
        tl.store(runners_up + index, tl.where(share > 0.0, rival, _NO_TOKEN))
        tl.store(confidences + 2 * index, 1.0 / total)
        tl.store(confidences + 2 * index + 1, share / total)


@triton.jit
def _truncate(
    row: tl.tensor,
    line: tl.tensor,
    best: tl.tensor,
    scaling: tl.tuple,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the floor of what top_k, top_p and min_p let through."""
    floor, top_k = tl.full([], ranking.FINITE_FLOOR, tl.int64), tl.load(line + settings.TOP_K)
    top_p = settings.load_real(line + settings.TOP_P)
    min_p = settings.load_real(line + settings.MIN_P)
    if (top_k > 0) & (top_k < VOCAB):
        floor = ranking.raise_floor(row, floor, best, scaling, top_k, False, VOCAB, BLOCK)
    if top_p < 1.0:
        floor = ranking.raise_floor(row, floor, best, scaling, top_p, True, VOCAB, BLOCK)
    if min_p > 0.0:
        floor = tl.maximum(floor, ranking.floor_of_weight(row, scaling, min_p, VOCAB, BLOCK))
    return floor


@triton.jit
def _race(
    row: tl.tensor,
    drafted: tl.tensor,
    total: tl.tensor,
    floor: tl.tensor,
    scaling: tl.tuple,
    key: tl.tuple,
    stream: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the token with the best scaled logit plus noise, and that score.

    With `drafted`, the race is over the residual. Rough scores show that most blocks can't win; the
    result is that of trying them all in fp64.
    """
    peak, temperature = scaling
    winner, best = tl.full([], _NO_TOKEN, tl.int32), tl.full([], float("-inf"), tl.float64)
    for first in range(0, VOCAB, BLOCK):
        ids, logits, ranks = ranking.load_block(row, first, VOCAB, BLOCK)
        words = noise.words(key, stream, first, BLOCK)
        at_most = (logits - peak) / temperature + noise.rough_gumbel(words) + noise.ROUGH_ERROR
        contends = (ranks >= floor) & (at_most >= best.to(tl.float32))
        if tl.max(contends.to(tl.int32)) != 0:
            scaled = (logits.to(tl.float64) - peak) / temperature
            if drafted is not None:
                logprobs = tl.load(drafted + ids, contends, other=0.0).to(tl.float64)
                residual = tl.exp(scaled) - tl.exp(logprobs) * total
                scaled = tl.log(tl.maximum(residual, 0.0))
            scores = tl.where(contends, scaled + noise.gumbel(words), float("-inf"))
            top = tl.max(scores)
            winner = tl.where(top > best, tl.min(tl.where(scores == top, ids, VOCAB)), winner)
            best = tl.maximum(best, top)
    return winner, best


@triton.jit
def _judge(
    row: tl.tensor,
    drafted: tl.tensor,
    proposed: tl.tensor,
    floor: tl.tensor,
    scaling: tl.tuple,
    key: tl.tuple,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Applies the ratio rule.

    It gives no token if the two distributions differ only by rounding.
    """
    total = ranking.total_weight(row, floor, scaling, VOCAB, BLOCK)
    logit = tl.load(row + proposed, proposed < VOCAB, other=float("-inf"))
    target = tl.where(ranking.rank_of(logit, proposed) >= floor, ranking.weigh(logit, scaling), 0.0)
    draft = tl.exp(tl.load(drafted + proposed, proposed < VOCAB, other=0.0).to(tl.float64)) * total
    chances = noise.uniform(noise.words(key, _ACCEPT, 0, 8))
    token = proposed
    if tl.sum(tl.where(tl.arange(0, 8) == 0, chances, 0.0)) * draft >= target:
        token, _ = _race(row, drafted, total, floor, scaling, key, _RESAMPLE, VOCAB, BLOCK)
    return token


@triton.jit
def _rate(
    row: tl.tensor,
    token: tl.tensor,
    score: tl.tensor,
    floor: tl.tensor,
    scaling: tl.tuple,
    key: tl.tuple,
    stream: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns the runner-up, its share of the softmax of the scores, and all shares, if the token's
    is 1.

    These reach no reply, so rough scores will do.
    """
    peak, temperature = scaling
    totals, seconds = tl.zeros([BLOCK], tl.float32), tl.full([BLOCK], ranking.NO_RANK, tl.int64)
    for first in range(0, VOCAB, BLOCK):
        ids, logits, ranks = ranking.load_block(row, first, VOCAB, BLOCK)
        scores = logits - peak
        if temperature > 0.0:
            rough = noise.rough_gumbel(noise.words(key, stream, first, BLOCK))
            scores = tl.where(ranks >= floor, scores / temperature + rough, float("-inf"))
        shares = tl.where(ids == token, 0.0, tl.exp(scores - score.to(tl.float32)))
        totals += shares
        seconds = tl.maximum(seconds, ranking.rank_of(shares, ids))
    second = tl.max(seconds)
    share = (second >> ranking.ID_BITS).to(tl.int32).to(tl.float32, bitcast=True)
    return ranking.token_of(second), share, 1.0 + tl.sum(totals)
