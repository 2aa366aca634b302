"""Bearer tokens, for both fronts."""

import hashlib
import hmac
from collections.abc import Mapping, Sequence

import grpc

from seedspec.errors import RequestError, StartupError


class ApiKeys:
    """The keys that clients may use. With none, anyone may call."""

    def __init__(self, keys: Sequence[str]) -> None:
        if not all(key and key.isascii() and key.isprintable() and " " not in key for key in keys):
            raise StartupError("an API key must be printable ASCII, with no spaces, and not empty")
        self._digests = list(map(_digest, keys))

    def check(self, headers: Mapping[str, str]) -> None:
        """Raises RequestError unless the headers hold a valid key.

        Its time depends on no key: digests have one length, and all are compared.
        """
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = _digest(token.strip())
        matches = sum(hmac.compare_digest(given, digest) for digest in self._digests)
        if self._digests and not (matches and scheme.lower() == "bearer"):
            problem = "the API key is wrong" if token else "send an API key, as a Bearer token"
            raise RequestError(grpc.StatusCode.UNAUTHENTICATED, problem)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
