"""Bearer tokens, for both fronts and for updates."""

import hashlib
import hmac
from collections.abc import Mapping, Sequence

import grpc

from seedspec.errors import RequestError, StartupError


class ApiKeys:
    """The keys that clients may use. With none, anyone may call."""

    def __init__(self, keys: Sequence[str], kind: str = "API key") -> None:
        if not all(key and key.isascii() and key.isprintable() and " " not in key for key in keys):
            raise StartupError(f"an {kind} must be printable ASCII, with no spaces, and not empty")
        self._digests, self._kind = list(map(_digest, keys)), kind

    def check(self, headers: Mapping[str, str]) -> None:
        """Raises RequestError unless the headers hold a valid key.

        Its time depends on no key: digests have one length, and all are compared.
        """
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = _digest(token.strip())
        matches = sum(hmac.compare_digest(given, digest) for digest in self._digests)
        if self._digests and not (matches and scheme.lower() == "bearer"):
            kind = self._kind
            problem = f"the {kind} is wrong" if token else f"send an {kind}, as a Bearer token"
            raise RequestError(grpc.StatusCode.UNAUTHENTICATED, problem)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
