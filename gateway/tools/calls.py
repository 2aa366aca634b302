"""One reply's tool calls, as a parser finds them."""

from seedspec.model.fingerprint import digest
from seedspec.types import ToolCall, ToolCallDelta


class Calls:
    """Collects calls for the reply's next piece: as deltas, and whole once they have ended.

    A call that has begun is never taken back, since a stream may have sent it.
    """

    def __init__(self, identity: object) -> None:
        """Call ids are digests of `identity`, a JSON value."""
        self._identity = identity
        self._id = self._name = ""
        self._arguments: list[str] = []
        self._num_sent: int | None = None  # of `_arguments`; None before the call's first delta
        self._deltas: list[ToolCallDelta] = []
        self._ended: list[ToolCall] = []
        self.count = 0  # of those that have begun

    def begin(self, name: str) -> None:
        self.count += 1
        self._id, self._name = f"call_{digest([self._identity, self.count])[:24]}", name
        self._arguments, self._num_sent = [], None

    def extend(self, arguments: str) -> None:
        """Adds to the JSON text of the call that has begun."""
        if arguments:
            self._arguments.append(arguments)

    def end(self) -> None:
        self._make_delta()
        self._ended.append(ToolCall(self._id, self._name, "".join(self._arguments)))

    def take(self) -> tuple[tuple[ToolCallDelta, ...], tuple[ToolCall, ...]]:
        """Returns the deltas since the last time, and the calls that have ended since then."""
        if not self.count:
            return (), ()
        self._make_delta()
        taken = tuple(self._deltas), tuple(self._ended)
        self._deltas, self._ended = [], []
        return taken

    def _make_delta(self) -> None:
        arguments, index = "".join(self._arguments[self._num_sent :]), self.count - 1
        if self._num_sent is None:
            self._deltas.append(ToolCallDelta(index, arguments, self._id, self._name))
        elif arguments:
            self._deltas.append(ToolCallDelta(index, arguments))
        self._num_sent = len(self._arguments)
