"""API keys, TLS on the fronts, and mutual TLS to workers."""

import json
import ssl
import urllib.error
import urllib.request

import grpc
import pytest
import trustme

from seedspec import Client, RequestError, Tls
from seedspec.errors import StartupError
from seedspec.transport.api_keys import ApiKeys
from seedspec.transport.rpc import open_channel
from seedspec.v1 import verify_pb2, verify_pb2_grpc
from tests.support.processes import Server, seedspec
from tests.support.services import ask, bits, health


def issue(folder, *names):
    """From an authority of its own."""
    folder.mkdir()
    authority, paths = trustme.CA(), [folder / name for name in ("cert.pem", "key.pem", "ca.pem")]
    leaf = authority.issue_cert(*names)
    for blob, path in zip(
        (leaf.cert_chain_pems[0], leaf.private_key_pem, authority.cert_pem), paths, strict=True
    ):
        blob.write_to_path(path)
    return Tls(*paths)


def get(url, authorization=None, body=None, context=None):
    headers = {"authorization": authorization} if authorization else {}
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, context=context) as response:
            return response.status
    except urllib.error.HTTPError as error:
        with error:
            return error.status


def test_every_way_in_needs_a_key_but_health_and_metrics(services, target, plain):
    receipt = plain.generate("a", max_tokens=1, return_receipt=True).receipt
    front = services.serve(target, http=True, settings={"api_keys": ["one", "two"]})
    body = {"prompt": "a", "max_tokens": 1}
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    routes = [
        ("completions", body),
        ("chat/completions", chat),
        ("models", None),
        (f"models/{target}", None),
    ]
    for key, is_right in [
        (None, False),
        ("on", False),
        ("one,two", False),
        ("one", True),
        ("two", True),
    ]:
        for route, sent in routes:
            assert get(f"{front.url}/v1/{route}", key and f"Bearer {key}", sent) == (
                200 if is_right else 401
            )
        with Client(front.address, api_key=key) as client:
            calls = [
                client.model,
                lambda: client.generate("a", max_tokens=1),
                lambda: [*client.stream("a", max_tokens=1)],
                lambda: client.replay(receipt),
            ]
            for call in calls:
                if is_right:
                    assert call()
                    continue
                with pytest.raises(RequestError, match="API key") as refusal:
                    call()
                assert refusal.value.code is grpc.StatusCode.UNAUTHENTICATED
    for header in ("Basic one", "one", "Bearer", "Bearer \xe9"):
        assert get(f"{front.url}/v1/models", header) == 401
    assert [get(f"{front.url}/{route}") for route in ("health", "ready", "metrics")] == [200] * 3
    assert health(front.address) == "SERVING"


@pytest.mark.parametrize("key", ["", "two words", "caf\xe9"])
def test_a_key_that_no_header_could_carry_is_refused(key):
    with pytest.raises(StartupError, match="an API key must be"):
        ApiKeys([key])


def test_tls_on_both_fronts_and_mutual_tls_to_a_worker(target, plain, tmp_path):
    public, inner = issue(tmp_path / "public", "127.0.0.1"), issue(tmp_path / "inner", "localhost")
    stranger = issue(tmp_path / "stranger", "localhost")
    mutual = ["--worker-cert", inner.certificate, "--worker-key", inner.key]
    mutual += ["--worker-ca", inner.authority]
    fronts = ["--tls-cert", public.certificate, "--tls-key", public.key, "--api-key", "sesame"]
    with Server("verify", "--model", target, "--port", 0, *mutual) as verifier:
        name = f"localhost:{verifier.port}"
        flags = ["--model", target, "--verifier", name, "--grpc-port", 0, "--http-port", 0]
        with Server("gateway", *flags, *mutual, *fronts) as front:
            request = ask("Hello", seed=1, max_tokens=9)
            with Client(
                front.address, api_key="sesame", tls=Tls(authority=public.authority)
            ) as client:
                assert bits(request.send(client)) == bits(request.send(plain))
            for tls in (None, Tls(authority=stranger.authority)):
                with (
                    Client(front.address, tls=tls) as client,
                    pytest.raises(RequestError, match="unavailable"),
                ):
                    client.model()
            context = ssl.create_default_context(cafile=public.authority)
            assert get(f"{front.url}/v1/models", "Bearer sesame", context=context) == 200
            keys = ["--tls-ca", public.authority, "--api-key", "sesame"]
            generate = "generate", "a", "--max-tokens", 1, "--grpc-port", front.port
            for command in (generate, ("check", front.url, "--only", "repeats")):
                assert seedspec(*command, *keys).returncode == 0

        def handshake(tls):
            with open_channel(name, tls) as channel:
                return verify_pb2_grpc.VerifyServiceStub(channel).Handshake(
                    verify_pb2.VerifyServiceHandshakeRequest(), 5
                )

        assert handshake(inner).info.model == target
        for tls in (
            None,
            Tls(authority=inner.authority),
            Tls(stranger.certificate, stranger.key, inner.authority),
        ):
            with pytest.raises(grpc.RpcError):
                handshake(tls)


def test_bad_files_are_named(tmp_path):
    one, other = issue(tmp_path / "one", "a"), issue(tmp_path / "other", "a")
    for files, cause in [
        ((one.certificate,), "must be given together"),
        ((one.certificate, other.key), "they are not a pair"),
        ((one.key, one.key), "not unencrypted PEM"),
        ((one.certificate, tmp_path / "missing"), "missing.*No such file"),
        ((None, None, one.key), "authority.*not unencrypted PEM"),
    ]:
        with pytest.raises(StartupError, match=cause):
            Tls(*files)


def test_files_are_read_once(tmp_path):
    tls = issue(tmp_path / "rotating", "a")
    tls.key.unlink()
    assert tls.channel_credentials()
