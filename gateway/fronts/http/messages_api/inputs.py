"""A call's arguments as a `tool_use` block's input, which has to be an object."""

from bisect import bisect_left

from pydantic_core import from_json

from gateway.fronts.http.encoding import encode
from gateway.fronts.http.routes import Json

_GROWTH = 32  # the text is parsed again when it has grown by one part in so many


class ToolInput:
    """Passes on a call's arguments for as long as they read as the start of a JSON object.

    A model may leave them unfinished, or get them wrong. Anthropic's client takes the finished
    members of the first, and raises for the second, so what follows a fault is left out.
    """

    def __init__(self) -> None:
        self._passed = self._held = ""
        self._is_broken = False

    @property
    def value(self) -> Json:
        return _parsed(self._passed) or {}

    def feed(self, text: str, *, final: bool = False) -> str:
        """Returns the text that may be sent now."""
        if self._is_broken:
            return ""
        self._held += text if self._passed or self._held else text.lstrip()
        if not self._held or (len(self._held) * _GROWTH < len(self._passed) and not final):
            return ""
        passed, held, self._held = self._passed, self._held, ""
        if _parsed(passed + held) is None:
            self._is_broken = True
            sound = bisect_left(
                range(len(held)), True, key=lambda at: _parsed(passed + held[: at + 1]) is None
            )
            held = held[:sound]
        self._passed += held
        return held


def _parsed(text: str) -> Json | None:
    try:
        value = from_json(text, allow_partial=True, allow_inf_nan=False)
        encode(value)  # a number may be too large for a float
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
