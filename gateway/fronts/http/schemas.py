"""The request bodies. Types are strict, null is the same as absent, and no field goes unread."""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from seedspec.parameters import PARAMETERS


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    harmless: ClassVar[frozenset[str]] = frozenset()  # no value of these could change a reply
    neutral: ClassVar[dict[str, object]] = {}  # not implemented, but this value asks for nothing

    @model_validator(mode="before")
    @classmethod
    def _drop_what_says_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            name: value
            for name, value in data.items()
            if value is not None and name not in cls.harmless and value != cls.neutral.get(name)
        }


class JsonSchemaFormat(_Object):
    harmless = frozenset({"name", "description", "strict"})  # a schema is always enforced
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class StructuredOutputs(_Object):
    """The output formats, as vLLM names them."""

    json_schema: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None


class StreamOptions(_Object):
    harmless = frozenset({"include_obfuscation"})
    neutral: ClassVar = {"continuous_usage_stats": False}
    include_usage: bool = False


# The parameters that have the same names, types and meanings on both routes and over gRPC.
SHARED: dict[str, Any] = {
    it.name: (it.type | None, None) for it in PARAMETERS.values() if not it.has_own_http_form
}


class GenerationBody(create_model("Shared", __base__=_Object, **SHARED)):  # type: ignore[misc]
    harmless = frozenset(
        {
            "metadata",
            "prediction",
            "prompt_cache_key",
            "prompt_cache_options",
            "prompt_cache_retention",
            "safety_identifier",
            "service_tier",
            "store",
            "user",
        }
    )
    neutral: ClassVar = {
        "bad_words": [],
        "include_stop_str_in_output": False,
        "length_penalty": 1,
        "skip_special_tokens": True,
        "use_beam_search": False,
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: list[str] | str | None = None
    stop_token_ids: list[int] | None = None
    logit_bias: dict[str, float] = Field(default_factory=dict)
    best_of: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None


class CompletionBody(GenerationBody):
    neutral: ClassVar = {**GenerationBody.neutral, "add_special_tokens": True, "suffix": ""}

    prompt: list[list[int]] | list[int] | list[str] | str
    logprobs: int | None = None
    echo: bool = False


class TextPart(_Object):
    harmless = frozenset({"cache_control", "prompt_cache_breakpoint"})
    type: Literal["text"]
    text: str


class FunctionCall(_Object):
    harmless = frozenset({"parsed_arguments"})  # OpenAI's client adds it to what it parsed
    name: str
    arguments: str


class MessageToolCall(_Object):
    harmless = frozenset({"index"})
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(_Object):
    harmless = frozenset({"annotations", "parsed"})
    neutral: ClassVar = {"type": "text"}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[TextPart] | str | None = None
    name: str | None = None
    tool_calls: list[MessageToolCall] = []
    tool_call_id: str | None = None


class Function(_Object):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class FunctionTool(_Object):
    type: Literal["function"]
    function: Function


class ChatBody(GenerationBody):
    neutral: ClassVar = {
        **GenerationBody.neutral,
        "add_generation_prompt": True,
        "chat_template_kwargs": {},
        "continue_final_message": False,
        "echo": False,
        "function_call": "none",
        "functions": [],
        "modalities": ["text"],
        "reasoning_effort": "none",
        "verbosity": "medium",
    }

    messages: list[ChatMessage]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[FunctionTool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    date: str | None = None
