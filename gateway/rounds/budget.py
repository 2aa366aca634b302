"""How much of each sequence one call to a worker may carry."""

_SETUP_BYTES = 1 << 20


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
