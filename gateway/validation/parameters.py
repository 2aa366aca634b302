"""Checks the parameters that don't depend on the prompt."""

import re
import secrets
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from typing import Any

from gateway.text.codec import TextCodec
from seedspec.errors import InvalidRequestError, one_line
from seedspec.parameters import PARAMETERS, SAMPLED, Parameters, to_float32
from seedspec.workers.sampling import Sampling

MAX_SALT = 256
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LISTED_TOKENS = 4096  # in logit_bias or stop_token_ids, which every step reads
MAX_ALLOWED_TOKENS = 1 << 16
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 256
MAX_BAD_WORD_TOKENS = 1 << 14  # in all, with and without a first space


def require(condition: bool, field: str, rule: str, value: object) -> None:
    if not condition:
        raise InvalidRequestError(field, f"must be {rule}, not {one_line(value, 40)}")


def checked(parameters: Parameters, name: str) -> Any:
    """Returns a parameter's value, or its default, once it is found within its bounds."""
    return PARAMETERS[name].value_in(parameters)


def fresh_seed() -> int:
    return secrets.randbits(53)  # 53 bits survive JavaScript


def check_sampling(parameters: Parameters, vocab_size: int) -> Sampling:
    numbers = {parameter.name: parameter.value_in(parameters) for parameter in SAMPLED}
    if not 0 < numbers["top_k"] < vocab_size:
        numbers["top_k"] = 0
    seed = checked(parameters, "seed")
    tops = [checked(parameters, name) for name in ("logprobs", "prompt_logprobs")]
    return Sampling(
        seed=fresh_seed() if seed is None else seed,
        logprobs=max((it for it in tops if it is not None), default=None),
        sampled_logprobs=checked(parameters, "logprobs_mode") == "sampled",
        with_support=bool(parameters.get("return_sampling_mask")),
        logit_bias=_logit_bias(parameters.get("logit_bias") or {}, vocab_size),
        **numbers,
    )


def check_stops(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
    require(len(stops) <= MAX_STOPS, "stop", f"at most {MAX_STOPS} strings", len(stops))
    for length in map(len, stops):
        rule = f"1 to {MAX_STOP_LENGTH} characters each"
        require(0 < length <= MAX_STOP_LENGTH, "stop", rule, length)
    return stops


def check_allowed_tokens(ids: Sequence[int] | None, vocab_size: int) -> Sequence[int]:
    if ids is None:
        return ()
    rule = f"1 to {MAX_ALLOWED_TOKENS} tokens"
    require(0 < len(ids) <= MAX_ALLOWED_TOKENS, "allowed_token_ids", rule, len(ids))
    check_token_ids("allowed_token_ids", ids, vocab_size)
    return array("I", sorted(set(ids)))


def check_bad_words(words: Sequence[str], codec: TextCodec) -> tuple[tuple[int, ...], ...]:
    """Returns the tokens of each word, with a space before it and without."""
    require(len(words) <= MAX_BAD_WORDS, "bad_words", f"at most {MAX_BAD_WORDS} words", len(words))
    tokenised, total = set(), 0
    for word in map(str.lstrip, words):
        rule = f"1 to {MAX_BAD_WORD_LENGTH} characters each, besides any first spaces"
        require(0 < len(word) <= MAX_BAD_WORD_LENGTH, "bad_words", rule, len(word))
        for text in (word, f" {word}"):
            tokenised.add(ids := tuple(codec.encode(text, add_special_tokens=False)))
            total += len(ids)
    rule = f"at most {MAX_BAD_WORD_TOKENS} tokens, counting each word with and without a space"
    require(total <= MAX_BAD_WORD_TOKENS, "bad_words", rule, total)
    return tuple(sorted(filter(None, tokenised)))


def check_salt(salt: str | None) -> str:
    length = len(salt or "")
    require(length <= MAX_SALT, "cache_salt", f"at most {MAX_SALT} characters", length)
    return salt or ""


def check_token_ids(field: str, ids: Iterable[int], vocab_size: int) -> None:
    for token in ids:
        if not 0 <= token < vocab_size:
            require(False, field, f"token ids from 0 to {vocab_size - 1}", token)


def check_list_length(field: str, ids: Sized) -> None:
    require(len(ids) <= MAX_LISTED_TOKENS, field, f"at most {MAX_LISTED_TOKENS} tokens", len(ids))


def check_listed_tokens(field: str, ids: Collection[int], vocab_size: int) -> None:
    check_list_length(field, ids)
    check_token_ids(field, ids, vocab_size)


def check_bias_keys(bias: Mapping[str, float]) -> dict[int, float]:
    """Returns a JSON object's logit_bias with token ids for keys, in place of strings."""
    if not all(re.fullmatch(r"[0-9]{1,10}", token) for token in bias):
        raise InvalidRequestError("logit_bias", "its keys must be token ids")
    return {int(token): amount for token, amount in bias.items()}


def _logit_bias(bias: Mapping[int, float], vocab_size: int) -> tuple[tuple[int, float], ...]:
    check_listed_tokens("logit_bias", bias, vocab_size)
    for amount in bias.values():
        require(-100 <= amount <= 100, "logit_bias", "from -100 to 100", amount)
    return tuple(sorted((token, to_float32(amount)) for token, amount in bias.items()))
