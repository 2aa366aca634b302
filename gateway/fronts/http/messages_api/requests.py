"""From the bodies of the Messages API to the equal chat."""

import json
from collections.abc import Iterator
from itertools import groupby

from gateway.config import GatewayConfig
from gateway.fronts.http.as_chat import ChatDraft, chat_call, chat_format, chat_tool, joined
from gateway.fronts.http.messages_api.errors import describe_error
from gateway.fronts.http.messages_api.rendering import MessageRenderer
from gateway.fronts.http.messages_api.schemas import (
    ContentBlock,
    CountBody,
    MessagesBody,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    Turn,
)
from gateway.fronts.http.routes import Json, Query, Route, Translation, adapter_fields
from gateway.observing.requests import ID_HEADER
from gateway.policies.catalog import Catalog
from gateway.validation.prompts import PromptChecker
from gateway.validation.shapes import read_as
from seedspec.errors import InvalidRequestError

_KEY_HEADER = "x-api-key"
# Claude Code's first system block. It is not for the model, and varies, so no prefix would repeat.
_BILLING_BLOCK = "x-anthropic-billing-header:"
_BLOCKS_OF_ROLE = {
    "system": {"text"},
    "user": {"text", "tool_result"},
    "assistant": {"text", "thinking", "tool_use"},
}


def translate(data: Json) -> Translation:
    return _as_chat(read_as(MessagesBody, data))


def count_tokens(_: GatewayConfig, catalog: Catalog, data: Json) -> Json:
    """Returns the length of the body's prompt, which may be more than the context's."""
    asked = _as_chat(read_as(CountBody, data))
    policy = catalog.named(asked.model)
    adds_special = asked.parameters.get("add_special_tokens")
    try:
        prompt = PromptChecker(policy).tokenise(asked.prompts[0], "prompts[0]", adds_special, True)
    except InvalidRequestError as error:
        raise asked.rename(error) from None
    return {"input_tokens": len(prompt.token_ids), **adapter_fields(policy.model)}


MESSAGES = Route(
    path="/v1/messages",
    summary="Answer a conversation, in Anthropic's Messages API",
    body=MessagesBody,
    describe_error=describe_error,
    key_header=_KEY_HEADER,
    operation="chat",
    id_prefix="msg_",
    id_headers=(ID_HEADER, "request-id"),  # Anthropic's client reads the second
    translate=translate,
)
COUNT_TOKENS = Query(
    path="/v1/messages/count_tokens",
    summary="Count the tokens of a conversation, in Anthropic's Messages API",
    body=CountBody,
    describe_error=describe_error,
    key_header=_KEY_HEADER,
    answer=count_tokens,
)


def _as_chat(body: CountBody) -> Translation:
    if isinstance(body.system, list):
        body.system = [it for it in body.system if not it.text.startswith(_BILLING_BLOCK)]
    chat = ChatDraft(body, "messages", "system")
    for place, turn in enumerate(body.messages):
        for message in _messages(turn, place):
            chat.add(message, place)
    is_left_open = body.continue_final_message is None and not body.add_generation_prompt
    last = chat.messages[-1] if chat.messages else {}
    if is_left_open and last.get("role") == "assistant" and not last.get("tool_calls"):
        chat.put("continue_final_message", True, f"messages[{len(body.messages) - 1}]")

    chat.fields["max_tokens"] = body.max_tokens
    chat.put("stop", body.stop_sequences, "stop_sequences")
    formats = {
        "output_format": body.output_format,
        "output_config.format": body.output_config.format,
    }
    for field, given in formats.items():
        chat.put("response_format", given and chat_format(given.definition), field)
    _put_tools(chat, body)
    _put_thinking(chat, body)
    return chat.translate(MessageRenderer)


def _messages(turn: Turn, place: int) -> Iterator[Json]:
    """Yields the chat's messages for a turn. Each of a user's tool results is one of its own."""
    if isinstance(turn.content, str) or not turn.content:
        yield {"role": turn.role, "content": turn.content or ""}
        return
    for index, block in enumerate(turn.content):
        if block.type not in _BLOCKS_OF_ROLE[turn.role]:
            problem = f"a {block.type} block cannot have the role {turn.role}"
            raise InvalidRequestError(f"messages[{place}].content[{index}]", problem)
    if turn.role == "assistant":
        yield _assistants(turn.content)
        return
    for is_text, blocks in groupby(turn.content, key=lambda it: it.type == "text"):
        if is_text:
            yield {"role": turn.role, "content": joined(list(blocks))}
        else:
            yield from (
                {"role": "tool", "content": joined(it.content), "tool_call_id": it.tool_use_id}
                for it in blocks
                if isinstance(it, ToolResultBlock)
            )


def _assistants(blocks: list[ContentBlock]) -> Json:
    thoughts = (it.thinking for it in blocks if isinstance(it, ThinkingBlock))
    return {
        "role": "assistant",
        "reasoning_content": "".join(thoughts) or None,
        "content": "".join(it.text for it in blocks if isinstance(it, TextBlock)),
        "tool_calls": [
            chat_call(it.id, it.name, json.dumps(it.input, ensure_ascii=False))
            for it in blocks
            if isinstance(it, ToolUseBlock)
        ],
    }


def _put_tools(chat: ChatDraft, body: CountBody) -> None:
    choice = body.tool_choice
    if (choice.type == "tool") != (choice.name is not None):
        problem = "must be given if the type is tool, and only then"
        raise InvalidRequestError("tool_choice.name", problem)
    mode = "required" if choice.type == "any" else choice.type
    chat.fields.update(
        tools=[
            chat_tool(
                it.name, description=it.description, parameters=it.input_schema, strict=it.strict
            )
            for it in body.tools
        ],
        tool_choice=mode if choice.name is None else chat_tool(choice.name),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
    )
    chat.names["parameters"] = "input_schema"


def _put_thinking(chat: ChatDraft, body: CountBody) -> None:
    chat.put("reasoning_effort", body.output_config.effort, "output_config.effort")
    if (thinking := body.thinking) is None:
        return
    if (thinking.type == "enabled") != (thinking.budget_tokens is not None):
        problem = "must be given if the type is enabled, and only then"
        raise InvalidRequestError("thinking.budget_tokens", problem)
    chat.put("thinking_token_budget", thinking.budget_tokens, "thinking.budget_tokens")
    if thinking.type == "disabled":  # for a model whose thinking has levels, and no switch
        chat.fields.setdefault("reasoning_effort", "none")
    own = body.chat_template_kwargs or {}
    if isinstance(own, dict):  # or else the chat refuses it
        switches = dict.fromkeys(("enable_thinking", "thinking"), thinking.type != "disabled")
        chat.fields["chat_template_kwargs"] = switches | own
