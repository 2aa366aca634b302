"""From a receipt to the request that replays it."""

from dataclasses import replace
from typing import Any, cast

import grpc

from gateway.policies.catalog import Catalog
from gateway.policies.policy import Policy
from gateway.receipts.format import OfferedTools, Receipt, parse
from gateway.replies.reader import ReplyReader
from gateway.text.codec import LATER_PARTS, TextCodec
from gateway.thinking import styles as thinking_styles
from gateway.thinking.styles import Thinking
from gateway.tools.choosing import style_named
from gateway.tools.offer import ToolOffer
from gateway.validation.chats import check_tools
from gateway.validation.defaults import FLAG_PARTS
from gateway.validation.grammars import answer_format, reply_grammar
from gateway.validation.parameters import (
    check_bias_keys,
    check_salt,
    check_sampling,
    check_token_ids,
    require,
)
from gateway.validation.request import ValidPrompt, ValidRequest
from gateway.validation.seeds import prompt_seed
from gateway.validation.sizes import check_json_size
from gateway.validation.thinking import budget_of, unparsed_thinking
from gateway.validation.validate import check_text_rules
from seedspec.errors import InvalidRequestError, RequestError, one_line
from seedspec.model.fingerprint import differing_parts, fingerprint
from seedspec.model.vocabulary import ADDED_TOKENS
from seedspec.parameters import MAX_N, Parameters
from seedspec.transport.strict_json import parse_object
from seedspec.types import Tool
from seedspec.workers.policies import ADAPTER_PART

_MOST_PARTS_SHOWN = 12


def read_replay(text: str, cache_salt: str, catalog: Catalog) -> tuple[Receipt, ValidRequest]:
    """Returns the receipt, and the request that replays it, or raises RequestError.

    A receipt is anyone's to write, so it is checked as a request is.
    """
    data, salt = parse_object(text, "receipt"), check_salt(cache_salt)
    try:
        receipt = parse(data)
        policy = _policy_of(receipt, catalog)
        request, model, codec = _request_of(receipt, salt, policy), policy.model, policy.codec
        if ADDED_TOKENS in model.fingerprint_parts.keys() - receipt.fingerprint_parts.keys():
            limit = codec.vocabulary.base_size
            request = replace(request, sampling=replace(request.sampling, vocab_limit=limit))
        if receipt.receipt_version == 1 and _passes_a_special_stop(request, codec):
            request = replace(request, stops_at_special_tokens=False)
        return receipt, request
    except InvalidRequestError as error:
        raise InvalidRequestError(f"receipt.{error.field}", error.problem) from error


def _policy_of(receipt: Receipt, catalog: Catalog) -> Policy:
    """Returns the current policy that has the receipt's fingerprint, or says which one it needs."""
    theirs = receipt.fingerprint_parts
    policy = catalog.with_adapter(theirs.get(ADAPTER_PART)) or catalog.base
    ours = {
        name: value
        for name, value in policy.model.fingerprint_parts.items()
        if name in theirs or name not in (*LATER_PARTS, *FLAG_PARTS)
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
        if "weights" in names or ADAPTER_PART in names:
            differences.append(f"it needs the policy with {_describe_policy(receipt)}")
        raise _refusal(f"it has another fingerprint: {'; '.join(differences)}")
    return policy


def _describe_policy(receipt: Receipt) -> str:
    parts, name = receipt.fingerprint_parts, one_line(receipt.model, 100)
    weights = f"the weights {one_line(parts.get('weights'), 60)}"
    if ADAPTER_PART not in parts:
        return f"{weights} and no adapter, which was served as {name!r}"
    adapter = one_line(parts[ADAPTER_PART], 60)
    return f"{weights} and the adapter {adapter}, which was served as {name!r}"


def _passes_a_special_stop(request: ValidRequest, codec: TextCodec) -> bool:
    """Returns whether a recorded reply goes on after a stop string with a special token in it."""
    if not request.special_stops:
        return False
    reader = ReplyReader(request, 0, codec)
    for token in (request.recorded or ())[:-1]:
        reader.read(token)
        if reader.finish_reason:
            return reader.stop_string in request.special_stops
    return False


def _request_of(receipt: Receipt, cache_salt: str, policy: Policy) -> ValidRequest:
    model, codec = policy.model, policy.codec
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
        parameters = _parameters_of(receipt)
        offer = _offer_of(given.tools, codec) if given.tools else None
        _check_seed_scope(receipt)
        answer = answer_format(parameters)
        unparsed = unparsed_thinking(prompt, offer, answer is not None, codec) if offer else None
        thinking = _thinking_of(receipt, unparsed, codec)
        if grammar := reply_grammar(answer, offer, thinking, codec.special, "tools"):
            grammar = replace(grammar, field=f"receipt.parameters.{grammar.field}")
        budget = budget_of(thinking, offer is not None, codec)
        thinking = thinking or unparsed  # the reader heeds it, even if the grammar did not
        return ValidRequest(
            policy=policy,
            prompts=[
                ValidPrompt(
                    prompt, None, max_tokens, receipt.seed, offer, grammar, thinking, budget
                )
            ],
            n=1,
            sampling=replace(check_sampling(parameters, model.vocab_size), choice=receipt.choice),
            end_token_ids=frozenset(given.end_token_ids),
            min_tokens=min(least, max_tokens),
            cache_salt=cache_salt,
            logprobs=parameters["logprobs"],
            **check_text_rules(parameters, codec, model.vocab_size),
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


def _check_seed_scope(receipt: Receipt) -> None:
    given, seed = receipt.parameters, receipt.parameters.request_seed
    if (seed is not None) != (given.seed_scope == "prompt"):
        raise InvalidRequestError("request_seed", "must be given if seed_scope is prompt, only")
    if seed is not None:
        require(-(2**63) <= seed < 2**63, "request_seed", "an int64", seed)
        if prompt_seed(seed, receipt.prompt_token_ids) != receipt.seed:
            raise InvalidRequestError("request_seed", "does not give the seed, with this prompt")


def _thinking_of(receipt: Receipt, unparsed: Thinking | None, codec: TextCodec) -> Thinking | None:
    """Returns the recorded thinking, which must be one that the model's replies can have."""
    if (given := receipt.parameters.thinking) is None:
        return None
    styles, budget = thinking_styles.STYLES, given.budget
    require(given.style in styles, "thinking.style", f"one of {', '.join(styles)}", given.style)
    require(0 <= (budget or 0) < 2**32, "thinking.budget", "from 0 to 2^32 - 1", budget)
    thinking = Thinking(styles[given.style], given.phase, given.parsed, budget)
    may_parse = given.parsed and "reasoning_parser" in receipt.fingerprint_parts
    if thinking != unparsed and not (may_parse and thinking.style == codec.thinking_style(True)):
        raise InvalidRequestError("thinking", "is not that of its model, fingerprint and prompt")
    return thinking


def _offer_of(given: OfferedTools, codec: TextCodec) -> ToolOffer:
    style = style_named(given.style, codec)
    require(len(given.offered) > 0, "tools.offered", "at least one tool", given.offered)
    tools = [
        Tool(it.name, None, _schema(it.parameters, "tools"), it.strict) for it in given.offered
    ]
    check_tools(tools)
    return ToolOffer(tools, style, given.required, given.several)


def _schema(text: str | None, field: str) -> dict[str, Any] | None:
    return None if text is None else parse_object(text, field)


def _refusal(cause: str) -> RequestError:
    return RequestError(grpc.StatusCode.FAILED_PRECONDITION, f"cannot audit the receipt: {cause}")
