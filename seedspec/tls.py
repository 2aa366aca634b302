"""TLS, from PEM files. A bad file is named at start, where gRPC would only log."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from seedspec.errors import StartupError, one_line


@dataclass(frozen=True)
class Tls:
    """One end of a connection. A server with an authority requires a certificate of its clients,
    and a client with none trusts gRPC's public roots.
    """

    certificate: Path | None = None
    key: Path | None = None
    authority: Path | None = None
    _pems: list[bytes | None] = field(default_factory=list, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if (self.certificate is None) != (self.key is None):
            raise StartupError("a TLS certificate and its key must be given together")
        context, what = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ""
        try:
            if self.certificate:
                what = f"the certificate {str(self.certificate)!r} with the key {str(self.key)!r}"
                context.load_cert_chain(self.certificate, self.key, password="")
            if self.authority:
                what = f"the certificate authority {str(self.authority)!r}"
                context.load_verify_locations(self.authority)
            # Read once, so that a file that is being replaced can't fail a later connection.
            paths = self.authority, self.key, self.certificate
            self._pems.extend(path.read_bytes() if path else None for path in paths)
        except ssl.SSLError as error:
            mismatch = error.reason == "KEY_VALUES_MISMATCH"
            cause = "they are not a pair" if mismatch else "it is not unencrypted PEM"
            raise StartupError(f"cannot use {what}: {cause}") from error
        except OSError as error:
            raise StartupError(f"cannot read {what}: {one_line(error.strerror)}") from error

    def server_credentials(self) -> grpc.ServerCredentials:
        authority, key, certificate = self._pems
        assert key
        assert certificate
        return grpc.ssl_server_credentials([(key, certificate)], authority, bool(authority))

    def client_context(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=self.authority)

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(*self._pems)
