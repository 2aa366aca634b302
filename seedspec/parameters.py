"""The table of request parameters: each one's name, type, default and range.

Validation, both fronts, the CLI, receipts and the workers' checks all read it. generation.proto
documents each parameter, and CONTRIBUTING.md says how to add one.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Annotated, Any, Literal, TypeAlias, TypedDict, get_args

from seedspec.errors import InvalidRequestError, one_line

LogprobsMode: TypeAlias = Literal["raw", "sampled"]
SeedScope: TypeAlias = Literal["request", "prompt"]

MAX_N = 128
MAX_TOP_LOGPROBS = 128


@dataclass(frozen=True)
class Parameter:
    """One row of the table."""

    default: Any = None
    bounds: tuple[float, float] | None = None  # both are allowed
    rule: str = ""  # the bounds in words, where their numbers would not help
    help: str = ""  # with it, `seedspec generate` and `seedspec chat` have a flag for the parameter
    # For a number that goes to the samplers as the field of `Sampling` with its name: the first
    # `receipt_version` that records it.
    sampled_since: int = 0
    has_own_http_form: bool = False  # the HTTP front translates it; others pass as they are
    name: str = ""
    type: Any = None  # without None

    def value_in(self, parameters: Mapping[str, Any]) -> Any:
        """Returns its value, or else its default. Raises InvalidRequestError if that is out of
        bounds, as NaN always is.
        """
        if (value := parameters.get(self.name)) is None:
            return self.default
        if self.bounds and not self.bounds[0] <= value <= self.bounds[1]:
            rule = self.rule or "from {} to {}".format(*self.bounds)
            raise InvalidRequestError(self.name, f"must be {rule}, not {one_line(value, 40)}")
        return to_float32(value) if self.type is float else value

    def allows_rounded(self, value: float) -> bool:
        """Returns whether the value is within the bounds, or within their roundings to float32."""
        low, high = self.bounds or (-math.inf, math.inf)
        return min(low, to_float32(low)) <= value <= max(high, to_float32(high))


def _sampled(default: float, low: float, high: float, text: str, **more: Any) -> Parameter:
    return Parameter(default, (low, high), help=text, **{"sampled_since": 1, **more})


_PLAIN, _TRANSLATED = Parameter(), Parameter(has_own_http_form=True)


class Parameters(TypedDict, total=False):
    """How to sample, and when to stop. None is the same as leaving a parameter out."""

    model: Annotated[str | None, _TRANSLATED]  # an adapter's name, or the base's
    seed: Annotated[int | None, Parameter(bounds=(-(2**63), 2**63 - 1))]
    seed_scope: Annotated[SeedScope | None, Parameter("request")]
    max_tokens: Annotated[
        int | None,
        Parameter(
            bounds=(0, 2**32),
            rule="at least 0, and fit the context",
            help="The most tokens to generate. By default, as many as fit.",
        ),
    ]
    temperature: Annotated[float | None, _sampled(1.0, 0, 1e38, "0 is greedy.")]
    top_k: Annotated[
        int | None,
        _sampled(
            0, -1, math.inf, "Keep the K likeliest tokens.", rule="positive, or 0 or -1 for off"
        ),
    ]
    top_p: Annotated[float | None, _sampled(1.0, 0, 1, "Keep the likeliest that hold this much.")]
    min_p: Annotated[float | None, _sampled(0.0, 0, 1, "Drop those below this share of the best.")]
    presence_penalty: Annotated[
        float | None, _sampled(0.0, -2, 2, "Taken from the logit of each token in the reply.")
    ]
    frequency_penalty: Annotated[
        float | None, _sampled(0.0, -2, 2, "The same, for each time that it is there.")
    ]
    repetition_penalty: Annotated[
        float | None, _sampled(1.0, 0.01, 100, "Scales down tokens in the prompt or the reply.")
    ]
    logit_bias: Annotated[Mapping[int, float] | None, _TRANSLATED]
    n: Annotated[int | None, Parameter(1, (1, MAX_N))]
    min_tokens: Annotated[int | None, Parameter(0)]  # its bound is max_tokens
    stop: Annotated[str | Sequence[str] | None, _TRANSLATED]
    stop_token_ids: Annotated[Sequence[int] | None, _TRANSLATED]
    ignore_eos: Annotated[bool | None, _PLAIN]
    include_stop_str_in_output: Annotated[bool | None, _PLAIN]
    skip_special_tokens: Annotated[bool | None, Parameter(True)]
    add_special_tokens: Annotated[bool | None, _PLAIN]  # its default depends on the prompt's form
    truncate_prompt_tokens: Annotated[
        int | None, Parameter(bounds=(-1, 2**32), rule="positive, or -1 for as many as fit")
    ]
    thinking_token_budget: Annotated[
        int | None,
        Parameter(
            bounds=(-1, 2**32 - 1),
            rule="at least 0 and below 2^32, or -1 for no limit",
            help="End the thinking after this many tokens.",
        ),
    ]
    allowed_token_ids: Annotated[Sequence[int] | None, _TRANSLATED]
    bad_words: Annotated[Sequence[str] | None, _TRANSLATED]
    logprobs: Annotated[int | None, Parameter(bounds=(0, MAX_TOP_LOGPROBS), has_own_http_form=True)]
    prompt_logprobs: Annotated[int | None, Parameter(bounds=(0, MAX_TOP_LOGPROBS))]
    logprobs_mode: Annotated[LogprobsMode | None, Parameter("raw")]
    echo: Annotated[bool | None, _TRANSLATED]
    return_token_ids: Annotated[bool | None, _PLAIN]
    return_receipt: Annotated[bool | None, _PLAIN]
    return_origins: Annotated[bool | None, _PLAIN]
    return_sampling_mask: Annotated[bool | None, _PLAIN]
    priority: Annotated[
        int | None,
        Parameter(0, (-(2**63), 2**63 - 1), help="Lower runs sooner. It changes no reply."),
    ]
    cache_salt: Annotated[str | None, _PLAIN]
    json_object: Annotated[bool | None, _TRANSLATED]
    json_schema: Annotated[Mapping[str, Any] | None, _TRANSLATED]
    regex: Annotated[str | None, _TRANSLATED]
    choice: Annotated[Sequence[str] | None, _TRANSLATED]
    grammar: Annotated[str | None, _TRANSLATED]


def _row(name: str, annotation: Any) -> Parameter:
    optional, row = get_args(annotation)
    *types, _ = get_args(optional)
    named: Parameter = replace(row, name=name, type=reduce(or_, types))
    return named


PARAMETERS = {name: _row(name, it) for name, it in Parameters.__annotations__.items()}
SAMPLED = [parameter for parameter in PARAMETERS.values() if parameter.sampled_since]


def to_float32(value: float) -> float:
    """Rounds a real parameter, which happens once. A denormal becomes 0, as in the kernels."""
    rounded: float = struct.unpack("f", struct.pack("f", value))[0]
    return rounded if abs(rounded) >= 2.0**-126 else 0.0
