"""The seedspec client, and what the three services share."""

from seedspec.client import AsyncClient, Client
from seedspec.errors import InvalidRequestError, RequestError, SeedspecError
from seedspec.types import (
    Chat,
    Completion,
    FinishReason,
    LogprobsMode,
    Message,
    ModelInfo,
    Parameters,
    Prompt,
    TokenLogprobs,
    Tool,
    ToolCall,
    ToolMode,
    TopLogprob,
    Usage,
)

__all__ = [
    "AsyncClient",
    "Chat",
    "Client",
    "Completion",
    "FinishReason",
    "InvalidRequestError",
    "LogprobsMode",
    "Message",
    "ModelInfo",
    "Parameters",
    "Prompt",
    "RequestError",
    "SeedspecError",
    "TokenLogprobs",
    "Tool",
    "ToolCall",
    "ToolMode",
    "TopLogprob",
    "Usage",
]
