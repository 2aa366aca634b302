"""The tokenizer's routes, as vLLM has them."""

from gateway.config import GatewayConfig
from gateway.fronts.http.requests import chat_of, name_field
from gateway.fronts.http.routes import Json, Query, adapter_fields, renamed
from gateway.fronts.http.schemas import DetokenizeBody, TokenizeBody
from gateway.policies.catalog import Catalog
from gateway.policies.policy import Policy
from gateway.validation.parameters import check_token_ids, require
from gateway.validation.prompts import PromptChecker
from gateway.validation.shapes import read_as
from gateway.validation.sizes import MAX_TOKENISED, check_json_size
from seedspec.errors import InvalidRequestError
from seedspec.types import Chat


def _tokenize(_: GatewayConfig, catalog: Catalog, data: Json) -> Json:
    body = read_as(TokenizeBody, data)
    policy = catalog.named(body.model)
    if (body.prompt is None) == (data.get("messages") is None):
        raise InvalidRequestError("prompt", "give either it or messages")
    check_json_size(
        (call.function.arguments for it in body.messages for call in it.tool_calls), "messages"
    )
    prompt = chat_of(body, data) if body.prompt is None else body.prompt
    try:
        ids = (
            PromptChecker(policy)
            .tokenise(prompt, "prompts[0]", body.add_special_tokens, may_be_longer=True)
            .token_ids
        )
    except InvalidRequestError as error:
        raise renamed(error, lambda field: name_field({}, 1, field)) from error
    return {
        "count": len(ids),
        "max_model_len": policy.model.context_length,
        "tokens": ids,
        "token_strs": map(policy.codec.tokenizer.id_to_token, ids)
        if body.return_token_strs
        else None,
        **adapter_fields(policy.model),
    }


def _detokenize(config: GatewayConfig, catalog: Catalog, data: Json) -> Json:
    body = read_as(DetokenizeBody, data)
    policy = catalog.named(body.model)
    codec, model = policy.codec, policy.model
    most = max(model.context_length, MAX_TOKENISED)
    require(len(body.tokens) <= most, "tokens", f"at most {most}", len(body.tokens))
    check_token_ids("tokens", body.tokens, model.vocab_size)
    pieces = [codec.token_bytes[token] for token in body.tokens]
    size, most = sum(map(len, pieces)), config.requests.max_request_bytes
    require(size <= most, "tokens", f"a text of at most {most} bytes", size)
    text = b"".join(pieces).decode(errors="replace")
    text = text.removeprefix(" ") if codec.has_space_prefix else text
    return {"prompt": text, **adapter_fields(model)}


def describe_tokenizer(policy: Policy) -> Json:
    """Returns the part of tokenizer_config.json that a client needs, as it is served."""
    codec, model = policy.codec, policy.model
    try:
        template = codec.template_for(Chat([])).source
    except InvalidRequestError:
        template = None
    return {
        **dict.fromkeys(["bos_token", "eos_token", "pad_token"]),
        **codec.named_tokens,
        "chat_template": template,
        "model_max_length": model.context_length,
        **adapter_fields(model),
    }


TOKENIZE = Query(
    path="/tokenize",
    summary="Give the token ids of a text or a conversation",
    body=TokenizeBody,
    answer=_tokenize,
)
DETOKENIZE = Query(
    path="/detokenize",
    summary="Give the text of token ids",
    body=DetokenizeBody,
    answer=_detokenize,
)
