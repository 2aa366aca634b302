"""The public API's values to and from protobuf."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date
from typing import Any, cast

from seedspec.errors import InvalidRequestError, one_line
from seedspec.types import (
    Chat,
    Completion,
    FinishReason,
    Message,
    ModelInfo,
    Parameters,
    Prompt,
    TokenLogprobs,
    TopLogprob,
    Usage,
)
from seedspec.v1 import generation_pb2 as pb
from seedspec.v1 import logprobs_pb2

_FINISH_REASONS: dict[FinishReason | None, pb.FinishReason.ValueType] = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
}
_FINISH_NAMES = {number: name for name, number in _FINISH_REASONS.items()}


@contextmanager
def _naming(field: str) -> Iterator[None]:
    """Protobuf rejects a value of the wrong type or range without saying whose it is."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidRequestError(field, one_line(error)) from None


def encode_prompt(prompt: Prompt) -> pb.Prompt:
    with _naming("prompt"):
        if isinstance(prompt, str):
            return pb.Prompt(text=prompt)
        if not isinstance(prompt, Chat):
            if not any(isinstance(item, Mapping) for item in prompt):
                return pb.Prompt(token_ids=pb.TokenIds(ids=cast(Sequence[int], prompt)))
            prompt = Chat(cast(Sequence[Message], prompt))
        messages = [pb.ChatMessage(**message) for message in prompt.messages]
        day = prompt.date.isoformat() if prompt.date else None
        return pb.Prompt(chat=pb.Chat(messages=messages, date=day))


def decode_prompt(prompt: pb.Prompt) -> str | list[int] | Chat:
    match prompt.WhichOneof("form"):
        case "text":
            return prompt.text
        case "token_ids":
            return list(prompt.token_ids.ids)
        case "chat":
            chat = prompt.chat
            with _naming("prompt.chat.date"):
                day = date.fromisoformat(chat.date) if chat.HasField("date") else None
            return Chat([Message(role=m.role, content=m.content) for m in chat.messages], day)
    raise InvalidRequestError("prompt", "one of text, token_ids and chat is required")


def encode_parameters(parameters: Parameters) -> pb.Parameters:
    encoded = pb.Parameters()
    for name, value in parameters.items():
        field: dict[str, Any] = {
            name: [value] if name == "stop" and isinstance(value, str) else value
        }
        with _naming(name):
            encoded.MergeFrom(pb.Parameters(**field))
    return encoded


def decode_parameters(parameters: pb.Parameters) -> Parameters:
    """Only the fields that were set, so that 0 and "left out" stay apart."""
    return cast(Parameters, {field.name: value for field, value in parameters.ListFields()})


def encode_logprobs(entry: TokenLogprobs) -> logprobs_pb2.TokenLogprobs:
    top = [logprobs_pb2.TopLogprob(token_id=token, logprob=value) for token, value in entry.top]
    return logprobs_pb2.TokenLogprobs(token_id=entry.token_id, logprob=entry.logprob, top=top)


def decode_logprobs(entry: logprobs_pb2.TokenLogprobs) -> TokenLogprobs:
    top = tuple(TopLogprob(other.token_id, other.logprob) for other in entry.top)
    return TokenLogprobs(entry.token_id, entry.logprob, top)


def encode_completion(completion: Completion) -> pb.Completion:
    encoded = pb.Completion(
        text=completion.text,
        token_ids=completion.token_ids,
        logprobs=map(encode_logprobs, completion.logprobs),
        finish_reason=_FINISH_REASONS[completion.finish_reason],
        seed=completion.seed,
        fingerprint=completion.fingerprint,
    )
    if usage := completion.usage:
        encoded.usage.prompt_tokens = usage.prompt_tokens
        encoded.usage.completion_tokens = usage.completion_tokens
        encoded.usage.accepted_draft_tokens = usage.accepted_draft_tokens
        encoded.usage.rejected_draft_tokens = usage.rejected_draft_tokens
    return encoded


def decode_completion(completion: pb.Completion) -> Completion:
    usage = completion.usage
    return Completion(
        text=completion.text,
        token_ids=tuple(completion.token_ids),
        logprobs=tuple(map(decode_logprobs, completion.logprobs)),
        seed=completion.seed,
        fingerprint=completion.fingerprint,
        finish_reason=_FINISH_NAMES[completion.finish_reason],
        usage=Usage(
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.accepted_draft_tokens,
            usage.rejected_draft_tokens,
        )
        if completion.HasField("usage")
        else None,
    )


def encode_model(model: ModelInfo) -> pb.Model:
    return pb.Model(**vars(model))


def decode_model(model: pb.Model) -> ModelInfo:
    return ModelInfo(
        name=model.name,
        context_length=model.context_length,
        vocab_size=model.vocab_size,
        fingerprint=model.fingerprint,
        fingerprint_parts=dict(sorted(model.fingerprint_parts.items())),
    )
