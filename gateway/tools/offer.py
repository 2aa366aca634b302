"""What one reply may call."""

from collections.abc import Sequence
from dataclasses import dataclass

from gateway.tools.styles import CallStyle
from seedspec.types import Tool


@dataclass(frozen=True)
class ToolOffer:
    tools: Sequence[Tool]
    style: CallStyle
    required: bool  # the reply is calls, and nothing else
    several: bool

    @property
    def needs_grammar(self) -> bool:
        return self.required or not self.several or any(tool.strict for tool in self.tools)
