"""What replies take of the gateway's memory, and the limit on one request's."""

from gateway.replies.logprobs import arrays_in, bytes_a_token
from gateway.validation.request import ValidPrompt, ValidRequest
from seedspec.errors import InvalidRequestError
from seedspec.types import Completion

_ID_BYTES, _ORIGIN_BYTES = 4, 120
_MASK_BYTES = 120  # of the array around a sampling mask's ids
_MOST_CEILING = 4  # times the limit


def generated_bytes(piece: Completion) -> int:
    """Returns the bytes of a piece's own tokens. Joining pieces does not change their sum."""
    size = len(piece.text) + len(piece.reasoning_content)
    size += _ID_BYTES * len(piece.token_ids) + _ORIGIN_BYTES * len(piece.origins)
    if piece.logprobs:
        size += sum(each.num_bytes for each in arrays_in(piece.logprobs))
    if piece.sampling_mask:
        size += _mask_bytes(piece)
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
    each = _token_bytes(request) + _least_mask_bytes(request)
    if is_whole and each * max(fewest, most // _MOST_CEILING) > limit - size:
        raise too_large(request, limit)


def limited_bytes(request: ValidRequest, piece: Completion) -> int:
    """Returns what a piece counts towards the limit on a request's whole replies.

    Its text is left out, so that the limit is a number of tokens that is known before the work,
    unless there are sampling masks.
    """
    return _token_bytes(request) * len(piece.token_ids) + _mask_bytes(piece)


def too_large(request: ValidRequest, limit: int) -> InvalidRequestError:
    advice = "stream them, or lower n, max_tokens or logprobs"
    if request.sampling.with_support:
        advice += ", or top_k, which bounds each sampling mask"
    problem = f"the replies could need more than the {limit} bytes that a request may hold"
    return InvalidRequestError("max_tokens", f"{problem}; {advice}")


def _token_bytes(request: ValidRequest) -> int:
    logprobs = 0 if request.logprobs is None else bytes_a_token(request.logprobs)
    return _ID_BYTES + logprobs + _ORIGIN_BYTES * request.return_origins


def _mask_bytes(piece: Completion) -> int:
    masks = piece.sampling_mask
    return _MASK_BYTES * len(masks) + _ID_BYTES * sum(map(len, masks))


def _least_mask_bytes(request: ValidRequest) -> int:
    """Returns about the least that each token's sampling mask will take."""
    sampling = request.sampling
    if not sampling.with_support:
        return 0
    if sampling.top_p < 1 or sampling.min_p or any(it.grammar for it in request.prompts):
        return _MASK_BYTES + _ID_BYTES
    num_ids = request.setup_of(0).most_mask_ids(request.policy.model.vocab_size)
    return _MASK_BYTES + _ID_BYTES * num_ids


def _fewest_tokens(request: ValidRequest, prompt: ValidPrompt) -> int:
    if prompt.grammar:  # a complete one outranks min_tokens
        return 0
    return request.min_tokens if request.end_token_ids or request.stop else prompt.max_tokens
