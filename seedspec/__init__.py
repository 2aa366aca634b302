"""The seedspec client, and what the three services share."""

import importlib
from typing import TYPE_CHECKING

from seedspec.errors import InvalidRequestError, RequestError, SeedspecError
from seedspec.parameters import LogprobsMode, Parameters, SeedScope
from seedspec.tls import Tls
from seedspec.types import (
    Audit,
    Chat,
    Completion,
    FinishReason,
    Message,
    ModelInfo,
    Origin,
    PauseMode,
    Prompt,
    TokenLogprobs,
    TokenOrigin,
    Tool,
    ToolCall,
    ToolCallDelta,
    ToolMode,
    TopLogprob,
    Usage,
)

_LAZY = {"AsyncClient": "seedspec.client", "Client": "seedspec.client", "LLM": "seedspec.llm"}

if TYPE_CHECKING:
    from seedspec.client import AsyncClient, Client
    from seedspec.llm import LLM
else:

    def __getattr__(name: str) -> object:
        """Imports the clients on first use, so that the kernels' tests run without the gRPC
        stubs.
        """
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)


__all__ = [
    "LLM",
    "AsyncClient",
    "Audit",
    "Chat",
    "Client",
    "Completion",
    "FinishReason",
    "InvalidRequestError",
    "LogprobsMode",
    "Message",
    "ModelInfo",
    "Origin",
    "Parameters",
    "PauseMode",
    "Prompt",
    "RequestError",
    "SeedScope",
    "SeedspecError",
    "Tls",
    "TokenLogprobs",
    "TokenOrigin",
    "Tool",
    "ToolCall",
    "ToolCallDelta",
    "ToolMode",
    "TopLogprob",
    "Usage",
]
