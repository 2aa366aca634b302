"""Writes each reply's receipt as the reply ends."""

import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

import numpy as np

from gateway.memory import Share
from gateway.receipts.format import (
    EffectiveParameters,
    OfferedTool,
    OfferedTools,
    Receipt,
    RecordedCall,
    RecordedThinking,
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
from seedspec.types import Completion
from seedspec.workers.sampling import Sampling

MAX_BYTES = 32 << 20  # of the parameters in one request's receipts


def check_size(request: ValidRequest) -> None:
    """Refuses a request whose receipts would be too large.

    Each receipt repeats the parameters, so a small request could have gigabytes written.
    """
    size = 0
    for prompt in request.prompts:
        recorded = _parameters(request, prompt, "").model_dump(exclude_unset=True)
        size += request.n * len(json.dumps(recorded))  # escaped to ASCII, as a receipt is
        if size > MAX_BYTES:
            problem = f"the receipts of so many replies would take over {MAX_BYTES} bytes"
            raise InvalidRequestError("n", problem)


async def with_receipts(
    pieces: AsyncIterator[Completion],
    request: ValidRequest,
    log: ReceiptLog | None,
    share: Share,
    is_whole: bool,
) -> AsyncIterator[Completion]:
    """Passes the pieces on, and adds each reply's receipt to its last one, to the log, or both.

    A receipt is in the log before its client is told that the reply has ended. `share` counts what
    is kept of a stream until then, and the receipts of whole replies.
    """

    def issue(reply: Completion) -> str:
        line = _receipt(request, reply).to_line()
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
    piece = replace(piece, logprobs=own[0] if own else (), prompt_logprobs=(), sampling_mask=())
    return replace(piece, origins=(), tool_call_deltas=())


def _receipt(request: ValidRequest, reply: Completion) -> Receipt:
    assert reply.finish_reason
    prompt, model = request.prompt_of(reply.index), request.policy.model
    logprobs = [value for each in arrays_in(reply.logprobs) for value in each.values]
    is_parsed = prompt.thinking is not None and prompt.thinking.is_parsed
    receipt = Receipt(
        receipt_version=1,
        model=model.name,
        fingerprint=model.fingerprint,
        fingerprint_parts=dict(sorted(model.fingerprint_parts.items())),
        context_length=model.context_length,
        llguidance=LLGUIDANCE_VERSION,
        seed=reply.seed,
        choice=reply.index % request.n,
        parameters=_parameters(request, prompt, reply.text + reply.stop_string),
        prompt_token_ids=list(prompt.token_ids),
        token_ids=list(reply.token_ids),
        logprobs=logprobs if reply.logprobs_mode else None,
        text=reply.text,
        tool_calls=list(map(RecordedCall.of, reply.tool_calls)),
        finish_reason=reply.finish_reason,
        **({"reasoning_content": reply.reasoning_content} if is_parsed else {}),
    )
    return receipt.model_copy(update={"receipt_version": receipt.least_version})


def _parameters(request: ValidRequest, prompt: ValidPrompt, text: str) -> EffectiveParameters:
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
        **_later_parameters(request, prompt, text),
    )


def _later_parameters(request: ValidRequest, prompt: ValidPrompt, text: str) -> dict[str, Any]:
    """Returns those parameters that the reply uses and that version 1 lacks."""
    later: dict[str, Any] = {
        "grammar": request.answer_format.get("grammar"),
        "allowed_token_ids": list(request.allowed_token_ids),
        "bad_words": list(request.bad_words),
        "include_stop_str_in_output": request.include_stop_str_in_output,
    }
    later = {name: value for name, value in later.items() if value}
    if not request.skip_special_tokens:
        later["skip_special_tokens"] = False
    if request.seed_scope == "prompt":
        later |= {"seed_scope": "prompt", "request_seed": request.sampling.seed}
    if (thinking := prompt.thinking) and (
        thinking.is_parsed or _may_differ_by_thinking(prompt, text)
    ):
        later["thinking"] = RecordedThinking(
            style=thinking.style.name,
            phase=thinking.phase,
            parsed=thinking.is_parsed,
            budget=thinking.budget,
        )
    return later


def _may_differ_by_thinking(prompt: ValidPrompt, text: str) -> bool:
    """Returns whether the reply may need a grammar that knows of its unparsed thinking.

    Version 1's does not, and has the same masks unless a call is begun there. `text` is the
    reply's, with its stop string.
    """
    opener = prompt.tools.style.opener if prompt.tools else ""
    return bool(prompt.grammar and opener and opener in text)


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
