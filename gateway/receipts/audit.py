"""From a receipt to the request that replays it, and from that request's reply to a finding."""

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import cast

import grpc

from gateway.receipts.format import Receipt, parse
from gateway.validation.grammars import Grammar
from gateway.validation.parameters import (
    check_bias_keys,
    check_salt,
    check_sampling,
    check_stops,
    check_token_ids,
    require,
)
from gateway.validation.request import MAX_N, ValidPrompt, ValidRequest
from seedspec.errors import InvalidRequestError, RequestError, one_line
from seedspec.fingerprint import differing_parts, fingerprint
from seedspec.grammar import LLGUIDANCE_VERSION
from seedspec.strict_json import parse_object
from seedspec.token_bytes import TokenBytes
from seedspec.types import Audit, Completion, ModelInfo, Parameters

_MOST_PARTS_SHOWN = 12


def read_replay(text: str, cache_salt: str, model: ModelInfo) -> tuple[Receipt, ValidRequest]:
    """Raises RequestError. A receipt is anyone's to write, so it is checked as a request is."""
    data, salt = parse_object(text, "receipt"), check_salt(cache_salt)
    try:
        receipt = parse(data)
        _check_fingerprint(receipt, model)
        return receipt, _request_of(receipt, salt, model)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"receipt.{error.field}", error.problem) from error


def _check_fingerprint(receipt: Receipt, model: ModelInfo) -> None:
    theirs, ours = receipt.fingerprint_parts, model.fingerprint_parts
    if fingerprint(theirs) != receipt.fingerprint:
        raise InvalidRequestError("fingerprint", "is not that of its fingerprint_parts")
    if "acceptance" in theirs:
        raise _refusal(
            "it is from --acceptance ratio, where a reply depends on its drafts, "
            "so a pass of the target cannot prove it"
        )
    if names := differing_parts(theirs, ours):
        differences = [
            f"{one_line(name, 20)} is {one_line(theirs.get(name, 'absent'), 60)} in the receipt, "
            f"and {ours.get(name, 'absent')} here"
            for name in names[:_MOST_PARTS_SHOWN]
        ]
        raise _refusal(f"it has another fingerprint: {'; '.join(differences)}")


def _request_of(receipt: Receipt, cache_salt: str, model: ModelInfo) -> ValidRequest:
    given, prompt, recorded = receipt.parameters, receipt.prompt_token_ids, receipt.token_ids
    require(0 <= receipt.choice < MAX_N, "choice", f"from 0 to {MAX_N - 1}", receipt.choice)
    require(-(2**63) <= receipt.seed < 2**63, "seed", "an int64", receipt.seed)
    require(len(prompt) > 0, "prompt_token_ids", "at least one token", prompt)
    check_token_ids("prompt_token_ids", prompt, model.vocab_size)
    if receipt.logprobs is not None and len(receipt.logprobs) != len(recorded):
        problem = f"there are {len(receipt.logprobs)}, for {len(recorded)} tokens"
        raise InvalidRequestError("logprobs", problem)

    # One token more than it has would show that it was cut short.
    max_tokens = min(given.max_tokens, len(recorded) + 1)
    if (needed := len(prompt) + max(max_tokens, 0)) > model.context_length:
        raise _refusal(
            f"it needs a context of {needed} tokens, and this server's is {model.context_length}"
        )
    grammar = (
        None if given.grammar is None else Grammar("receipt.parameters.grammar", given.grammar)
    )
    try:
        rule, least = f"from 0 to max_tokens, which is {given.max_tokens}", given.min_tokens
        require(0 <= least <= given.max_tokens, "min_tokens", rule, least)
        check_token_ids("end_token_ids", set(given.end_token_ids), model.vocab_size)
        parameters = cast(Parameters, given.model_dump())
        parameters["seed"] = receipt.seed
        parameters["logprobs"] = None if receipt.logprobs is None else 0
        parameters["logit_bias"] = check_bias_keys(given.logit_bias)
        return ValidRequest(
            prompts=[ValidPrompt(prompt, None, max_tokens, None, grammar)],
            n=1,
            sampling=replace(check_sampling(parameters, model.vocab_size), choice=receipt.choice),
            stop=check_stops(given.stop),
            end_token_ids=frozenset(given.end_token_ids),
            min_tokens=min(least, max_tokens),
            cache_salt=cache_salt,
            # An id that no token has is a finding, like any other wrong one.
            recorded=tuple(each if 0 <= each < model.vocab_size else 0 for each in recorded),
        )
    except InvalidRequestError as error:
        raise InvalidRequestError(f"parameters.{error.field}", error.problem) from error


def _refusal(cause: str) -> RequestError:
    return RequestError(grpc.StatusCode.FAILED_PRECONDITION, f"cannot audit the receipt: {cause}")


async def compare(
    receipt: Receipt, pieces: AsyncIterator[Completion], token_bytes: TokenBytes
) -> Audit:
    """It reads no further than the first difference."""
    proved, text, finish_reason = 0, "", None
    async for piece in pieces:
        for index, token in enumerate(piece.token_ids):
            if receipt.token_ids[proved : proved + 1] != [token]:
                return Audit(_wrong_token(receipt, proved, token, token_bytes), proved, token)
            if receipt.logprobs and receipt.logprobs[proved] != piece.logprobs[index].logprob:
                values = receipt.logprobs[proved], piece.logprobs[index].logprob
                return Audit(_differs(f"logprobs[{proved}]", *map(repr, values)), proved)
            proved += 1
        text, finish_reason = text + piece.text, piece.finish_reason

    if proved < len(receipt.token_ids):
        return Audit(f"token_ids[{proved}] comes after the reply's end ({finish_reason})", proved)
    if finish_reason != receipt.finish_reason:
        return Audit(_differs("finish_reason", receipt.finish_reason, str(finish_reason)), proved)
    return Audit("" if text == receipt.text else "text is not what its tokens spell", proved)


def _wrong_token(receipt: Receipt, index: int, expected: int, token_bytes: TokenBytes) -> str:
    def shown(token: int) -> str:
        spelt = token_bytes[token] if 0 <= token < 2**31 else b""
        return f"{one_line(token, 20)} {spelt.decode(errors='backslashreplace')!r}"

    recorded = shown(receipt.token_ids[index]) if index < len(receipt.token_ids) else "missing"
    finding = _differs(f"token_ids[{index}]", recorded, shown(expected))
    if receipt.parameters.grammar and receipt.llguidance != LLGUIDANCE_VERSION:
        theirs = one_line(receipt.llguidance, 20)
        finding += f"; llguidance was {theirs}, and is {LLGUIDANCE_VERSION} here"
    return finding


def _differs(field: str, recorded: str, expected: str) -> str:
    return f"{field} is {recorded}, where this model and seed give {expected}"
