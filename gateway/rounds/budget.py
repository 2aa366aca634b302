"""How much of each sequence one call to a worker may carry."""

_SETUP_BYTES = 1 << 20
_QUICK_CALLS_TO_GROW = 16


class CallBudget:
    """Shares out what one call to a worker may carry.

    Decoding always goes ahead. Longer updates share a chunk of tokens, first come, first served.

    A worker is sent a sequence's setup with its first tokens. A call has room for only so many long
    ones, or it would outgrow gRPC's limit, and fail for every request in it.
    """

    def __init__(self, chunk_tokens: int, decoding_tokens: int) -> None:
        self._tokens = chunk_tokens
        self._decoding_tokens = decoding_tokens
        self._setup_bytes = _SETUP_BYTES

    def take(self, wanted: int) -> int:
        """Takes up to `wanted` tokens from what is left of the chunk, and returns how many."""
        taken = min(wanted, self._tokens)
        self._tokens -= taken
        return taken

    def grant(self, offset: int, wanted: int, setup_size: int) -> int:
        """Returns how many of the `wanted` tokens from `offset` on to send."""
        if offset == 0 and self._setup_bytes <= 0:
            return 0
        granted = wanted if wanted <= self._decoding_tokens else self.take(wanted)
        if offset == 0 and granted:
            self._setup_bytes -= setup_size
        return granted


class ChunkBackoff:
    """Shrinks a drafter's chunk after a call times out, and grows it back after quick calls.

    It grows slowly because the verifier goes on during a timeout. A drafter that soon met the same
    size again could lose more tokens each time than it had read, and never catch up.
    """

    def __init__(self) -> None:
        self._num_halvings = 0
        self._num_quick_calls = 0

    def cut(self, chunk_tokens: int) -> int:
        return max(chunk_tokens >> self._num_halvings, 1)

    def note_timeout(self) -> None:
        self._num_halvings += 2
        self._num_quick_calls = 0

    def note_quick_call(self) -> None:
        """Counts a call that carried a whole chunk, and came back well within its deadline."""
        self._num_quick_calls += 1
        if self._num_quick_calls == _QUICK_CALLS_TO_GROW:
            self._num_halvings, self._num_quick_calls = max(self._num_halvings - 1, 0), 0
