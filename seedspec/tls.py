"""TLS for gRPC, from PEM files. A bad file is named at start, where gRPC would only log."""

import ssl
from dataclasses import dataclass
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
        except ssl.SSLError as error:
            mismatch = error.reason == "KEY_VALUES_MISMATCH"
            cause = "they are not a pair" if mismatch else "it is not unencrypted PEM"
            raise StartupError(f"cannot use {what}: {cause}") from error
        except OSError as error:
            raise StartupError(f"cannot read {what}: {one_line(error.strerror)}") from error

    def server_credentials(self) -> grpc.ServerCredentials:
        assert self.certificate
        assert self.key
        pair = self.key.read_bytes(), self.certificate.read_bytes()
        return grpc.ssl_server_credentials([pair], _read(self.authority), bool(self.authority))

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(
            *map(_read, (self.authority, self.key, self.certificate))
        )


def _read(path: Path | None) -> bytes | None:
    return path.read_bytes() if path else None
