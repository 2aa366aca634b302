"""From a receipt to the request that replays it."""

from dataclasses import replace
from typing import Any, cast

import grpc

from gateway.receipts.format import OfferedTools, Receipt, parse
from gateway.text.codec import LATER_PARTS
from gateway.tools.offer import ToolOffer
from gateway.tools.styles import STYLES
from gateway.validation.chats import check_tools
from gateway.validation.grammars import answer_format, reply_grammar
from gateway.validation.parameters import (
    check_bias_keys,
    check_salt,
    check_sampling,
    check_stops,
    check_token_ids,
    require,
)
from gateway.validation.request import ValidPrompt, ValidRequest
from gateway.validation.sizes import check_json_size
from seedspec.errors import InvalidRequestError, RequestError, one_line
from seedspec.model.fingerprint import differing_parts, fingerprint
from seedspec.model.vocabulary import ADDED_TOKENS, Vocabulary
from seedspec.parameters import MAX_N, Parameters
from seedspec.transport.strict_json import parse_object
from seedspec.types import ModelInfo, Tool

_MOST_PARTS_SHOWN = 12


def read_replay(
    text: str, cache_salt: str, model: ModelInfo, vocabulary: Vocabulary
) -> tuple[Receipt, ValidRequest]:
    """Returns the receipt, and the request that replays it, or raises RequestError.

    A receipt is anyone's to write, so it is checked as a request is.
    """
    data, salt = parse_object(text, "receipt"), check_salt(cache_salt)
    try:
        receipt = parse(data)
        _check_fingerprint(receipt, model)
        request = _request_of(receipt, salt, model)
        if ADDED_TOKENS in model.fingerprint_parts.keys() - receipt.fingerprint_parts.keys():
            request = replace(
                request, sampling=replace(request.sampling, vocab_limit=vocabulary.base_size)
            )
        return receipt, request
    except InvalidRequestError as error:
        raise InvalidRequestError(f"receipt.{error.field}", error.problem) from error


def _check_fingerprint(receipt: Receipt, model: ModelInfo) -> None:
    theirs = receipt.fingerprint_parts
    ours = {
        name: value
        for name, value in model.fingerprint_parts.items()
        if name in theirs or name not in LATER_PARTS
    }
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

    # One more token would show that a reply which says that it ran to its length did not.
    max_tokens = min(given.max_tokens, len(recorded) + 1)
    room = model.context_length - len(prompt)
    needed = max_tokens if receipt.finish_reason == "length" else max(len(recorded), 1)
    if needed > room:
        raise _refusal(
            f"it needs a context of {len(prompt) + needed} tokens, "
            f"and this server's is {model.context_length}"
        )
    max_tokens = min(max_tokens, room)
    try:
        require(given.max_tokens >= 0, "max_tokens", "at least 0", given.max_tokens)
        rule, least = f"from 0 to max_tokens, which is {given.max_tokens}", given.min_tokens
        require(0 <= least <= given.max_tokens, "min_tokens", rule, least)
        check_token_ids("end_token_ids", set(given.end_token_ids), model.vocab_size)
        offered = given.tools.offered if given.tools else []
        schemas = [given.json_schema, *(tool.parameters for tool in offered)]
        check_json_size(filter(None, schemas), "tools" if offered else "json_schema")
        parameters, offer = _parameters_of(receipt), _offer_of(given.tools) if given.tools else None
        if grammar := reply_grammar(answer_format(parameters), offer, "tools"):
            grammar = replace(grammar, field=f"receipt.parameters.{grammar.field}")
        return ValidRequest(
            prompts=[ValidPrompt(prompt, None, max_tokens, offer, grammar)],
            n=1,
            sampling=replace(check_sampling(parameters, model.vocab_size), choice=receipt.choice),
            stop=check_stops(given.stop),
            end_token_ids=frozenset(given.end_token_ids),
            min_tokens=min(least, max_tokens),
            cache_salt=cache_salt,
            answer_format=parameters,
            # An id that no token has is a finding, like any other wrong one.
            recorded=tuple(each if 0 <= each < model.vocab_size else 0 for each in recorded),
        )
    except InvalidRequestError as error:
        raise InvalidRequestError(f"parameters.{error.field}", error.problem) from error


def _parameters_of(receipt: Receipt) -> Parameters:
    given = receipt.parameters
    parameters = cast(Parameters, given.model_dump())
    parameters["seed"] = receipt.seed
    parameters["logprobs"] = None if receipt.logprobs is None else 0
    parameters["logit_bias"] = check_bias_keys(given.logit_bias)
    parameters["json_schema"] = _schema(given.json_schema, "json_schema")
    return parameters


def _offer_of(given: OfferedTools) -> ToolOffer:
    require(given.style in STYLES, "tools.style", f"one of {', '.join(STYLES)}", given.style)
    require(len(given.offered) > 0, "tools.offered", "at least one tool", given.offered)
    tools = [
        Tool(it.name, None, _schema(it.parameters, "tools"), it.strict) for it in given.offered
    ]
    check_tools(tools)
    return ToolOffer(tools, STYLES[given.style], given.required, given.several)


def _schema(text: str | None, field: str) -> dict[str, Any] | None:
    return None if text is None else parse_object(text, field)


def _refusal(cause: str) -> RequestError:
    return RequestError(grpc.StatusCode.FAILED_PRECONDITION, f"cannot audit the receipt: {cause}")
