"""What replies take of the gateway's memory, and the limit on one request's."""

from gateway.replies.logprobs import arrays_in, bytes_a_token
from gateway.validation.request import ValidPrompt, ValidRequest
from seedspec.errors import InvalidRequestError
from seedspec.types import Completion

_ID_BYTES, _ORIGIN_BYTES = 4, 120
_MOST_CEILING = 4  # times the limit


def generated_bytes(piece: Completion) -> int:
    """Returns the bytes of a piece's own tokens. Joining pieces does not change their sum."""
    size = len(piece.text) + len(piece.reasoning_content)
    size += _ID_BYTES * len(piece.token_ids) + _ORIGIN_BYTES * len(piece.origins)
    if piece.logprobs:
        size += sum(each.num_bytes for each in arrays_in(piece.logprobs))
    if piece.tool_calls:
        size += sum(len(call.arguments) for call in piece.tool_calls)
    if piece.tool_call_deltas:
        size += sum(len(delta.arguments) for delta in piece.tool_call_deltas)
    return size


def prompt_bytes(request: ValidRequest, num_scored: int | None = None) -> int:
    """Returns the bytes of so many prompt tokens' logprobs: by default, of all that it asks for."""
    if request.prompt_logprobs is None:
        return 0
    if num_scored is None:
        num_scored = request.num_prompt_tokens - request.num_replies  # a first token has none
    return num_scored * bytes_a_token(request.prompt_logprobs)


def check_reply_size(request: ValidRequest, is_whole: bool, limit: int) -> None:
    """Refuses a request whose replies are sure to be too large to hold.

    `max_tokens` is often a ceiling far above the replies, so alone it is refused only when it is
    several times too high.
    """
    if (size := prompt_bytes(request)) > limit:
        raise InvalidRequestError(
            "echo" if request.echo else "prompt_logprobs",
            f"the prompts' logprobs would take {size} bytes, and a request may hold {limit}; "
            "send fewer prompts at a time, or lower n or logprobs",
        )
    fewest = request.n * sum(_fewest_tokens(request, prompt) for prompt in request.prompts)
    most = request.n * sum(it.max_tokens for it in request.prompts) * request.has_max_tokens
    if is_whole and max(fewest, most // _MOST_CEILING) > room_for_tokens(request, limit):
        raise too_large(limit)


def room_for_tokens(request: ValidRequest, limit: int) -> int:
    """Returns how many tokens its whole replies may have.

    Their text is left out, so that the number is known before the work.
    """
    top = request.logprobs
    each = _ID_BYTES + (0 if top is None else bytes_a_token(top))
    return (limit - prompt_bytes(request)) // (each + _ORIGIN_BYTES * request.return_origins)


def too_large(limit: int) -> InvalidRequestError:
    return InvalidRequestError(
        "max_tokens",
        f"the replies could need more than the {limit} bytes that a request may hold; "
        "stream them, or lower n, max_tokens or logprobs",
    )


def _fewest_tokens(request: ValidRequest, prompt: ValidPrompt) -> int:
    if prompt.grammar:  # a complete one outranks min_tokens
        return 0
    return request.min_tokens if request.end_token_ids or request.stop else prompt.max_tokens
