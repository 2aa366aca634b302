"""Writes each reply's receipt as the reply ends."""

from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gateway.receipts.format import VERSION, EffectiveParameters, Receipt
from gateway.receipts.log import ReceiptLog
from gateway.reply import ReplyBuilder
from gateway.validation.parameters import to_float32
from gateway.validation.request import ValidRequest
from seedspec.grammar import LLGUIDANCE_VERSION
from seedspec.types import Completion, ModelInfo


@dataclass
class _Output:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


async def with_receipts(
    pieces: AsyncIterator[Completion],
    request: ValidRequest,
    replies: Sequence[ReplyBuilder],
    model: ModelInfo,
    log: ReceiptLog | None,
) -> AsyncIterator[Completion]:
    """A receipt is in the log before its client is told that the reply has ended."""
    outputs: defaultdict[int, _Output] = defaultdict(_Output)
    async for piece in pieces:
        index = piece.index
        outputs[index].token_ids += piece.token_ids
        outputs[index].logprobs += (entry.logprob for entry in piece.logprobs)
        if piece.finish_reason:
            line = _receipt(request, index, replies[index], outputs.pop(index), model).to_line()
            if log:
                log.append(line)
            if request.return_receipt:
                piece = replace(piece, receipt=line)
        yield piece


def _receipt(
    request: ValidRequest, index: int, reply: ReplyBuilder, output: _Output, model: ModelInfo
) -> Receipt:
    prompt, setup = request.prompt_of(index), request.setup_of(index)
    sampling, constraints = setup.sampling, setup.constraints
    return Receipt(
        receipt_version=VERSION,
        model=model.name,
        fingerprint=model.fingerprint,
        fingerprint_parts=dict(sorted(model.fingerprint_parts.items())),
        context_length=model.context_length,
        llguidance=LLGUIDANCE_VERSION,
        seed=sampling.seed,
        choice=sampling.choice,
        parameters=EffectiveParameters(
            max_tokens=prompt.max_tokens,
            min_tokens=constraints.min_tokens,
            temperature=_shortest(sampling.temperature),
            top_k=sampling.top_k,
            top_p=_shortest(sampling.top_p),
            min_p=_shortest(sampling.min_p),
            presence_penalty=_shortest(sampling.presence_penalty),
            frequency_penalty=_shortest(sampling.frequency_penalty),
            repetition_penalty=_shortest(sampling.repetition_penalty),
            logit_bias={str(token): _shortest(amount) for token, amount in sampling.logit_bias},
            stop=list(request.stop),
            end_token_ids=list(constraints.end_token_ids),
            grammar=constraints.grammar,
            logprobs_mode="sampled" if sampling.sampled_logprobs else "raw",
        ),
        prompt_token_ids=list(prompt.token_ids),
        token_ids=output.token_ids,
        logprobs=None if sampling.logprobs is None else output.logprobs,
        text=reply.written,
        finish_reason="length" if reply.finish_reason == "length" else "stop",
    )


def _shortest(value: float) -> float:
    """0.8 for the float32 nearest to it. A limit, such as 0.01, is then within its range again."""
    short = float(str(np.float32(value)))
    return short if to_float32(short) == value else value
