"""From the body of /inference/v1/generate to the gateway's prompt and parameters."""

from functools import partial
from typing import ClassVar

from gateway.fronts.http.requests import check_request_id, name_field, options_of, parameters_of
from gateway.fronts.http.routes import Json, Route, Translation, renamed
from gateway.fronts.http.schemas import SamplingFields, StreamOptions, _Object
from gateway.fronts.http.tokens_api.rendering import TokensRenderer
from gateway.validation.shapes import Items, read_as
from seedspec.errors import InvalidRequestError

_BESIDE = ("cache_salt", "priority", "return_token_ids")  # vLLM has these outside sampling_params


class SamplingParams(SamplingFields):
    harmless = frozenset({"detokenize", "output_kind"})  # a reply has no text, and is given whole

    logprobs: int | None = None


class GenerateBody(_Object):
    neutral: ClassVar = {"output_mode": "tokens"}

    token_ids: Items[int]
    sampling_params: SamplingParams
    model: str | None = None
    request_id: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = None
    priority: int | None = None
    return_token_ids: bool | None = None


def translate(data: Json) -> Translation:
    body = read_as(GenerateBody, data)
    asked = body.sampling_params
    try:
        parameters, names = parameters_of(asked)
    except InvalidRequestError as error:
        raise renamed(error, "sampling_params.{}".format) from None
    beside = {name: it for name in _BESIDE if (it := getattr(body, name)) is not None}
    for name, value in beside.items():
        if parameters.get(name) not in (None, value):
            raise InvalidRequestError(name, f"differs from sampling_params.{name}")
    parameters.update(beside)  # type: ignore[typeddict-item]
    parameters["logprobs"] = asked.logprobs
    if asked.return_sampling_mask is None:
        # TRL has no field to ask with, and reads the masks just when it filters.
        is_filtered = (asked.top_k or 0) > 0 or asked.top_p not in (None, 1) or asked.min_p
        parameters["return_sampling_mask"] = bool(is_filtered)
    inner = parameters.keys() - beside.keys()
    names = {name: f"sampling_params.{names.get(name, name)}" for name in inner}
    return Translation(
        prompts=[body.token_ids],
        parameters=parameters,
        model=body.model,
        is_stream=body.stream,
        name_field=partial(name_field, names | {"prompt": "token_ids"}, 1),
        make_renderer=partial(TokensRenderer, options_of(asked, body.stream_options, True)),
        request_id=check_request_id(body.request_id),
    )


GENERATE = Route(
    path="/inference/v1/generate",
    summary="Continue token ids, with the sampling masks if they are filtered",
    body=GenerateBody,
    operation="text_completion",
    id_prefix="generate-tokens-",
    translate=translate,
)
