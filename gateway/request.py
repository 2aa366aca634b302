"""From what a caller sent to a request that is known to be good."""

import secrets
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from gateway.text.codec import TextCodec
from seedspec.errors import InvalidRequestError
from seedspec.protocol import Sampling
from seedspec.types import Chat, ModelInfo, Parameters

MAX_TOP_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
_MAX_TEMPERATURE = 1e38  # it must fit a float32


@dataclass(frozen=True)
class ValidRequest:
    prompt: Sequence[int]
    sampling: Sampling
    max_tokens: int  # with the prompt, it fits the context
    stop: tuple[str, ...]


def validate(
    prompt: str | list[int] | Chat, parameters: Parameters, codec: TextCodec, model: ModelInfo
) -> ValidRequest:
    """Raises InvalidRequestError, which names the field."""
    sampling = _sampling(parameters, model.vocab_size)
    stop = _stops(parameters.get("stop"))
    ids = _prompt_ids(prompt, codec, model)
    return ValidRequest(ids, sampling, _max_tokens(parameters, len(ids), model), stop)


def _require(condition: bool, field: str, rule: str, value: float) -> None:
    if not condition:
        raise InvalidRequestError(field, f"must be {rule}, not {value}")


def _to_float32(value: float) -> float:
    """The one rounding that a real parameter gets. The kernels treat denormals as zero."""
    rounded: float = struct.unpack("f", struct.pack("f", value))[0]
    return rounded if rounded >= 2.0**-126 else 0.0


def _sampling(parameters: Parameters, vocab_size: int) -> Sampling:
    seed, logprobs = parameters.get("seed"), parameters.get("logprobs")
    temperature, top_p = parameters.get("temperature"), parameters.get("top_p")
    temperature = 1.0 if temperature is None else temperature
    top_p = 1.0 if top_p is None else top_p
    top_k, min_p = parameters.get("top_k") or 0, parameters.get("min_p") or 0.0

    # Each comparison is false for NaN.
    rule = f"from 0 to {_MAX_TEMPERATURE}"
    _require(0 <= temperature <= _MAX_TEMPERATURE, "temperature", rule, temperature)
    _require(top_k >= -1, "top_k", "positive, or 0 or -1 for off", top_k)
    _require(0 < top_p <= 1, "top_p", "above 0 and at most 1", top_p)
    _require(0 <= min_p <= 1, "min_p", "from 0 to 1", min_p)
    if logprobs is not None:
        rule = f"from 0 to {MAX_TOP_LOGPROBS}"
        _require(0 <= logprobs <= MAX_TOP_LOGPROBS, "logprobs", rule, logprobs)
    return Sampling(
        seed=secrets.randbits(53) if seed is None else seed,  # 53 bits survive JavaScript
        temperature=_to_float32(temperature),
        top_k=top_k if 0 < top_k < vocab_size else 0,
        top_p=_to_float32(top_p),
        min_p=_to_float32(min_p),
        logprobs=logprobs,
    )


def _stops(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
    _require(len(stops) <= MAX_STOPS, "stop", f"at most {MAX_STOPS} strings", len(stops))
    for length in map(len, stops):
        rule = f"1 to {MAX_STOP_LENGTH} characters each"
        _require(0 < length <= MAX_STOP_LENGTH, "stop", rule, length)
    return stops


def _prompt_ids(prompt: str | list[int] | Chat, codec: TextCodec, model: ModelInfo) -> list[int]:
    context = model.context_length
    if isinstance(prompt, list):
        field, ids = "prompt.token_ids", prompt
    else:
        if isinstance(prompt, Chat):
            field, text = "prompt.chat.messages", _render(prompt, codec)
        else:
            field, text = "prompt.text", prompt
        if len(text) > context * codec.longest_token:  # not worth the memory to tokenise
            raise InvalidRequestError(
                field, f"{len(text)} characters cannot fit the context of {context} tokens"
            )
        # A template writes its own special tokens.
        ids = codec.encode(text, add_special_tokens=isinstance(prompt, str)) if text else []

    if not ids:
        raise InvalidRequestError(field, "the prompt is empty")
    if len(ids) >= context:
        raise InvalidRequestError(
            field, f"{len(ids)} tokens leave no room for a reply in the context of {context} tokens"
        )
    for index, token in enumerate(ids):
        if not 0 <= token < model.vocab_size:
            raise InvalidRequestError(
                field, f"token {index} has the id {token}, outside 0 to {model.vocab_size - 1}"
            )
    return ids


def _render(chat: Chat, codec: TextCodec) -> str:
    if not chat.messages:
        raise InvalidRequestError("prompt.chat.messages", "there must be at least one")
    for index, message in enumerate(chat.messages):
        if not message["role"]:
            raise InvalidRequestError(f"prompt.chat.messages[{index}].role", "is required")
    return codec.render(chat)


def _max_tokens(parameters: Parameters, prompt_length: int, model: ModelInfo) -> int:
    room, asked = model.context_length - prompt_length, parameters.get("max_tokens")
    if asked is None:
        return room
    _require(asked >= 1, "max_tokens", "at least 1", asked)
    if asked > room:
        raise InvalidRequestError(
            "max_tokens",
            f"{asked} is too many: the prompt's {prompt_length} tokens leave {room} "
            f"of the context of {model.context_length}",
        )
    return asked
