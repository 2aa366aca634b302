"""Checks a whole request, and makes the validated one of it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, cast

from gateway.policies.policy import Policy
from gateway.text.codec import TextCodec
from gateway.validation.grammars import FORMATS, answer_format, check_grammar_size
from gateway.validation.parameters import (
    check_allowed_tokens,
    check_bad_words,
    check_listed_tokens,
    check_salt,
    check_sampling,
    check_stops,
    checked,
    require,
)
from gateway.validation.prompts import PromptChecker
from gateway.validation.request import DecodedPrompt, ValidPrompt, ValidRequest
from gateway.validation.sizes import check_json_size
from gateway.validation.thinking import check_budget
from seedspec.errors import InvalidRequestError
from seedspec.parameters import Parameters
from seedspec.types import Chat

MAX_REPLIES = 2048
MAX_PROMPT_TOKENS = 1 << 21  # in a request, counted once for each reply
MAX_GRAMMARS_BYTES = 16 << 20  # of the different grammars in a request


def validate(
    prompts: Sequence[DecodedPrompt], parameters: Parameters, policy: Policy
) -> ValidRequest:
    """Checks a request, and renders and tokenises its prompts. Grammars are yet to be compiled.

    It raises InvalidRequestError, which names the field.
    """
    codec, vocab_size, defaults = policy.codec, policy.model.vocab_size, policy.defaults
    checker, parameters = PromptChecker(policy), defaults.fill(parameters)
    n = checked(parameters, "n")
    rule = f"1 to {MAX_REPLIES // n} prompts where n is {n}"
    require(0 < len(prompts) * n <= MAX_REPLIES, "prompts", rule, len(prompts))
    stop_token_ids = frozenset(parameters.get("stop_token_ids") or ())
    check_listed_tokens("stop_token_ids", stop_token_ids, vocab_size)
    eos_token_ids = () if parameters.get("ignore_eos") else codec.eos_token_ids
    answer = answer_format(parameters)
    if chats := [prompt for prompt in prompts if isinstance(prompt, Chat)]:
        _check_calls_size(chats)
    budget = check_budget(parameters, defaults.parses_reasoning, len(chats) < len(prompts))
    sampling = check_sampling(parameters, vocab_size)
    logprobs, prompt_logprobs = parameters.get("logprobs"), parameters.get("prompt_logprobs")
    if prompt_logprobs is None and parameters.get("echo"):
        prompt_logprobs = logprobs
    request = ValidRequest(
        policy=policy,
        n=n,
        sampling=sampling,
        end_token_ids=stop_token_ids.union(t for t in eos_token_ids if t < vocab_size),
        min_tokens=checked(parameters, "min_tokens"),
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        seed_scope=checked(parameters, "seed_scope"),
        echo=bool(parameters.get("echo")),
        return_token_ids=bool(parameters.get("return_token_ids")),
        return_receipt=bool(parameters.get("return_receipt")),
        return_origins=bool(parameters.get("return_origins")),
        has_max_tokens=parameters.get("max_tokens") is not None,
        priority=checked(parameters, "priority"),
        cache_salt=check_salt(parameters.get("cache_salt")),
        **check_text_rules(parameters, codec, vocab_size),
        prompts=_within_limits(
            (
                checker.check(it, f"prompts[{index}]", parameters, sampling.seed, answer, budget)
                for index, it in enumerate(prompts)
            ),
            n,
        ),
    )
    for prompt in request.prompts:
        rule = f"from 0 to max_tokens, which is {prompt.max_tokens}"
        require(
            0 <= request.min_tokens <= prompt.max_tokens, "min_tokens", rule, request.min_tokens
        )
        if prompt.grammar:
            must_be_whole = answer is not None or bool(prompt.tools and prompt.tools.required)
            _check_endings(parameters, must_be_whole)
            if not request.end_token_ids:
                raise InvalidRequestError(prompt.grammar.field, "the model has no EOS to end on")
    return request


def check_text_rules(parameters: Parameters, codec: TextCodec, vocab_size: int) -> dict[str, Any]:
    """Returns the fields of a ValidRequest that say what a reply may hold, and how it is read. A
    receipt has them as the request did.
    """
    words = tuple(parameters.get("bad_words") or ())
    bad_word_ids = check_bad_words(words, codec)
    stops = check_stops(parameters.get("stop"))
    return {
        "stop": stops,
        "special_stops": {it: parts for it in stops if (parts := codec.special.split(it)) != [it]},
        "answer_format": cast(Parameters, {name: parameters.get(name) for name in FORMATS}),
        "allowed_token_ids": check_allowed_tokens(parameters.get("allowed_token_ids"), vocab_size),
        "bad_words": words,
        "bad_word_ids": tuple(ids for ids in bad_word_ids if max(ids) < vocab_size),
        "skip_special_tokens": checked(parameters, "skip_special_tokens"),
        "include_stop_str_in_output": bool(parameters.get("include_stop_str_in_output")),
    }


def _check_calls_size(chats: list[Chat]) -> None:
    """Refuses earlier calls whose arguments, which are JSON texts, would parse to too much."""
    messages = (message for chat in chats for message in chat.messages)
    arguments = (call.arguments for it in messages for call in it.get("tool_calls", ()))
    check_json_size(arguments, "prompts[0].chat.messages" if len(chats) == 1 else "prompts")


def _within_limits(prompts: Iterable[ValidPrompt], n: int) -> list[ValidPrompt]:
    """Returns the prompts, or raises as soon as they are too large, with the rest untokenised.

    Prompts with equal grammars share one copy of the source.
    """
    taken, total, sources, size = [], 0, dict[str, str](), 0
    for prompt in prompts:
        if (total := total + n * len(prompt.token_ids)) > MAX_PROMPT_TOKENS:
            problem = f"more than {MAX_PROMPT_TOKENS} tokens, counting each prompt n times"
            raise InvalidRequestError("prompts", problem)
        if grammar := prompt.grammar:
            check_grammar_size(grammar)
            source = sources.setdefault(grammar.source, grammar.source)
            size += len(source) * (source is grammar.source)
            if size > MAX_GRAMMARS_BYTES:
                problem = f"the prompts' grammars have more than {MAX_GRAMMARS_BYTES} bytes"
                raise InvalidRequestError(grammar.field, problem)
            prompt = replace(prompt, grammar=replace(grammar, source=source))
        taken.append(prompt)
    return taken


def _check_endings(parameters: Parameters, must_be_whole: bool) -> None:
    """Refuses the parameters that would end a constrained reply in some other way.

    A constrained reply that stops is valid, so only its grammar may stop it.
    """
    for name in ("ignore_eos", "stop", "stop_token_ids") if must_be_whole else ("ignore_eos",):
        if parameters.get(name):
            raise InvalidRequestError(
                name, "cannot be combined with structured output or constrained tool calls"
            )
