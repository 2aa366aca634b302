"""Checks the parameters that don't depend on the prompt."""

import re
import secrets
import struct
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, cast

from seedspec.errors import InvalidRequestError, one_line
from seedspec.sampling import Sampling
from seedspec.types import Parameters

MAX_TOP_LOGPROBS = 20
MAX_SALT = 256
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LISTED_TOKENS = 4096  # in logit_bias or stop_token_ids, which every step reads


def require(condition: bool, field: str, rule: str, value: object) -> None:
    if not condition:
        raise InvalidRequestError(field, f"must be {rule}, not {one_line(value, 40)}")


def bounded(parameters: Parameters, name: str, default: Any, low: float, high: float) -> Any:
    """The parameter's value, or its default. NaN is within no bounds."""
    value = cast(Mapping[str, Any], parameters).get(name)
    if value is None:
        return default
    require(low <= value <= high, name, f"from {low} to {high}", value)
    return value


def fresh_seed() -> int:
    return secrets.randbits(53)  # 53 bits survive JavaScript


def check_sampling(parameters: Parameters, vocab_size: int) -> Sampling:
    def real(name: str, default: float, low: float, high: float) -> float:
        return to_float32(bounded(parameters, name, default, low, high))

    top_k = parameters.get("top_k") or 0
    require(top_k >= -1, "top_k", "positive, or 0 or -1 for off", top_k)
    return Sampling(
        seed=bounded(parameters, "seed", fresh_seed(), -(2**63), 2**63 - 1),
        temperature=real("temperature", 1, 0, 1e38),
        top_k=top_k if 0 < top_k < vocab_size else 0,
        top_p=real("top_p", 1, 0, 1),
        min_p=real("min_p", 0, 0, 1),
        logprobs=bounded(parameters, "logprobs", None, 0, MAX_TOP_LOGPROBS),
        sampled_logprobs=parameters.get("logprobs_mode") == "sampled",
        presence_penalty=real("presence_penalty", 0, -2, 2),
        frequency_penalty=real("frequency_penalty", 0, -2, 2),
        repetition_penalty=real("repetition_penalty", 1, 0.01, 100),
        logit_bias=_logit_bias(parameters.get("logit_bias") or {}, vocab_size),
    )


def check_stops(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
    require(len(stops) <= MAX_STOPS, "stop", f"at most {MAX_STOPS} strings", len(stops))
    for length in map(len, stops):
        rule = f"1 to {MAX_STOP_LENGTH} characters each"
        require(0 < length <= MAX_STOP_LENGTH, "stop", rule, length)
    return stops


def check_salt(salt: str | None) -> str:
    length = len(salt or "")
    require(length <= MAX_SALT, "cache_salt", f"at most {MAX_SALT} characters", length)
    return salt or ""


def check_token_ids(field: str, ids: Iterable[int], vocab_size: int) -> None:
    for token in ids:
        require(0 <= token < vocab_size, field, f"token ids from 0 to {vocab_size - 1}", token)


def check_listed_tokens(field: str, ids: Collection[int], vocab_size: int) -> None:
    require(len(ids) <= MAX_LISTED_TOKENS, field, f"at most {MAX_LISTED_TOKENS} tokens", len(ids))
    check_token_ids(field, ids, vocab_size)


def check_bias_keys(bias: Mapping[str, float]) -> dict[int, float]:
    """A JSON object's keys are strings."""
    if not all(re.fullmatch(r"[0-9]{1,10}", token) for token in bias):
        raise InvalidRequestError("logit_bias", "its keys must be token ids")
    return {int(token): amount for token, amount in bias.items()}


def _logit_bias(bias: Mapping[int, float], vocab_size: int) -> tuple[tuple[int, float], ...]:
    check_listed_tokens("logit_bias", bias, vocab_size)
    for amount in bias.values():
        require(-100 <= amount <= 100, "logit_bias", "from -100 to 100", amount)
    return tuple(sorted((token, to_float32(amount)) for token, amount in bias.items()))


def to_float32(value: float) -> float:
    """The one rounding that a real parameter gets. The kernels treat denormals as zero."""
    rounded: float = struct.unpack("f", struct.pack("f", value))[0]
    return rounded if abs(rounded) >= 2.0**-126 else 0.0
