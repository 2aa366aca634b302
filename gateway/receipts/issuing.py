"""Writes each reply's receipt as the reply ends."""

import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import replace

import numpy as np

from gateway.memory import Share
from gateway.receipts.format import (
    EffectiveParameters,
    OfferedTool,
    OfferedTools,
    Receipt,
    RecordedCall,
)
from gateway.receipts.log import ReceiptLog
from gateway.replies.joining import JoinedPieces
from gateway.replies.logprobs import arrays_in
from gateway.replies.sizes import generated_bytes
from gateway.tools.offer import ToolOffer
from gateway.validation.request import ValidPrompt, ValidRequest
from seedspec.errors import InvalidRequestError
from seedspec.model.grammar import LLGUIDANCE_VERSION
from seedspec.parameters import SAMPLED, Parameter, to_float32
from seedspec.types import Completion, ModelInfo
from seedspec.workers.sampling import Sampling

MAX_BYTES = 32 << 20  # of the parameters in one request's receipts


def check_size(request: ValidRequest) -> None:
    """Refuses a request whose receipts would be too large.

    Each receipt repeats the parameters, so a small request could have gigabytes written.
    """
    size = 0
    for prompt in request.prompts:
        size += request.n * len(json.dumps(_parameters(request, prompt).model_dump()))
        if size > MAX_BYTES:
            problem = f"the receipts of so many replies would take over {MAX_BYTES} bytes"
            raise InvalidRequestError("n", problem)


async def with_receipts(
    pieces: AsyncIterator[Completion],
    request: ValidRequest,
    model: ModelInfo,
    log: ReceiptLog | None,
    share: Share,
    is_whole: bool,
) -> AsyncIterator[Completion]:
    """Passes the pieces on, and adds each reply's receipt to its last one, to the log, or both.

    A receipt is in the log before its client is told that the reply has ended. `share` counts what
    is kept of a stream until then, and the receipts of whole replies.
    """

    def issue(reply: Completion) -> str:
        line = _receipt(request, reply, model).to_line()
        if log:
            log.append(line)
        return line

    earlier: dict[int, JoinedPieces] = {}
    async for piece in pieces:
        if not is_whole:
            kept = _recorded_part(piece)
            share.add(generated_bytes(kept))
            if piece.index in earlier:
                earlier[piece.index].add(kept)
            else:
                earlier[piece.index] = JoinedPieces(kept)
        if piece.finish_reason:
            reply = piece if is_whole else earlier.pop(piece.index).piece()
            line = await asyncio.to_thread(issue, reply)
            share.add(len(line) * request.return_receipt if is_whole else -generated_bytes(reply))
            if request.return_receipt:
                piece = replace(piece, receipt=line)
        yield piece


def _recorded_part(piece: Completion) -> Completion:
    """Returns the piece without what no receipt has, which may be most of its memory."""
    own = [each.without_top() for each in arrays_in(piece.logprobs)]
    return replace(piece, logprobs=own[0] if own else (), prompt_logprobs=(), origins=())


def _receipt(request: ValidRequest, reply: Completion, model: ModelInfo) -> Receipt:
    assert reply.finish_reason
    prompt = request.prompt_of(reply.index)
    logprobs = [value for each in arrays_in(reply.logprobs) for value in each.values]
    return Receipt(
        receipt_version=max(it.sampled_since for it in _recorded(request.sampling)),
        model=model.name,
        fingerprint=model.fingerprint,
        fingerprint_parts=dict(sorted(model.fingerprint_parts.items())),
        context_length=model.context_length,
        llguidance=LLGUIDANCE_VERSION,
        seed=reply.seed,
        choice=reply.index % request.n,
        parameters=_parameters(request, prompt),
        prompt_token_ids=list(prompt.token_ids),
        token_ids=list(reply.token_ids),
        logprobs=logprobs if reply.logprobs_mode else None,
        text=reply.text,
        tool_calls=list(map(RecordedCall.of, reply.tool_calls)),
        finish_reason=reply.finish_reason,
    )


def _parameters(request: ValidRequest, prompt: ValidPrompt) -> EffectiveParameters:
    sampling, answer = request.sampling, request.answer_format
    schema, choice = answer.get("json_schema"), answer.get("choice")
    return EffectiveParameters(
        max_tokens=prompt.max_tokens,
        min_tokens=request.min_tokens,
        **{it.name: _shortest(getattr(sampling, it.name)) for it in _recorded(sampling)},
        logit_bias={str(token): _shortest(amount) for token, amount in sampling.logit_bias},
        logprobs_mode="sampled" if sampling.sampled_logprobs else "raw",
        stop=list(request.stop),
        end_token_ids=sorted(request.end_token_ids),
        json_object=bool(answer.get("json_object")),
        json_schema=None if schema is None else json.dumps(schema),
        regex=answer.get("regex"),
        choice=None if choice is None else list(choice),
        tools=_tools(prompt.tools) if prompt.tools else None,
    )


def _recorded(sampling: Sampling) -> list[Parameter]:
    """Returns the sampled parameters to record. One that uses nothing newer stays at version 1."""
    return [
        it for it in SAMPLED if it.sampled_since == 1 or getattr(sampling, it.name) != it.default
    ]


def _tools(offer: ToolOffer) -> OfferedTools:
    offered = [
        OfferedTool(
            name=tool.name,
            parameters=None if tool.parameters is None else json.dumps(tool.parameters),
            strict=tool.strict,
        )
        for tool in offer.tools
    ]
    return OfferedTools(
        style=offer.style.name, required=offer.required, several=offer.several, offered=offered
    )


def _shortest(value: float) -> float:
    """Returns the shortest decimal that rounds to a float32, such as 0.8.

    A bound, such as 0.01, is then within its range again. An integer is returned as it is.
    """
    if isinstance(value, int):
        return value
    short = float(str(np.float32(value)))
    return short if to_float32(short) == value else value
