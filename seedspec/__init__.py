"""The seedspec client, and what the three services share."""

import importlib
from typing import TYPE_CHECKING

from seedspec.errors import InvalidRequestError, RequestError, SeedspecError
from seedspec.tls import Tls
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

if TYPE_CHECKING:
    from seedspec.client import AsyncClient, Client
else:

    def __getattr__(name: str) -> object:
        """The clients load on first use, so that the kernels' tests run without the gRPC stubs."""
        if name not in ("AsyncClient", "Client"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("seedspec.client"), name)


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
    "Tls",
    "TokenLogprobs",
    "Tool",
    "ToolCall",
    "ToolMode",
    "TopLogprob",
    "Usage",
]
