"""The request bodies. Types are strict, null is the same as absent, and no field goes unread."""

from itertools import islice
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model, field_validator, model_validator

from gateway.validation.parameters import check_list_length
from gateway.validation.shapes import Items
from seedspec.parameters import PARAMETERS

# No object has so many fields, so its first names hold an unknown one. Each would cost an error.
_MOST_NAMES = 256


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    harmless: ClassVar[frozenset[str]] = frozenset()  # no value of these could change a reply
    neutral: ClassVar[dict[str, object]] = {}  # not implemented, but this value asks for nothing

    @model_validator(mode="before")
    @classmethod
    def _drop_what_says_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        said = {
            name: value
            for name, value in data.items()
            if value is not None and name not in cls.harmless and value != cls.neutral.get(name)
        }
        return dict(islice(said.items(), _MOST_NAMES)) if len(said) > _MOST_NAMES else said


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
    choice: Items[str] | None = None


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
    stop: Items[str] | str | None = None
    stop_token_ids: Items[int] | None = None
    logit_bias: dict[str, float] = Field(default_factory=dict)
    best_of: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_first(cls, bias: Any) -> Any:
        if isinstance(bias, dict):
            check_list_length("logit_bias", bias)
        return bias


class CompletionBody(GenerationBody):
    neutral: ClassVar = {**GenerationBody.neutral, "add_special_tokens": True, "suffix": ""}

    prompt: Items[Items[int]] | Items[int] | Items[str] | str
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
    content: Items[TextPart] | str | None = None
    name: str | None = None
    tool_calls: Items[MessageToolCall] = []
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

    messages: Items[ChatMessage]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Items[FunctionTool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    date: str | None = None
