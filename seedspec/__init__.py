"""The seedspec client, and what the three services share."""

from seedspec.client import AsyncClient, Client
from seedspec.errors import InvalidRequestError, RequestError, SeedspecError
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

__all__ = [
    "AsyncClient",
    "Chat",
    "Client",
    "Completion",
    "FinishReason",
    "InvalidRequestError",
    "Message",
    "ModelInfo",
    "Parameters",
    "Prompt",
    "RequestError",
    "SeedspecError",
    "TokenLogprobs",
    "TopLogprob",
    "Usage",
]
