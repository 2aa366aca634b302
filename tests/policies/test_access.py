"""Who may update, and from where: at the gateway, and at each worker."""

import grpc
import pytest

from seedspec import Client, InvalidRequestError, RequestError
from seedspec.errors import StartupError
from seedspec.transport.update_access import UpdateAccess
from seedspec.v1 import draft_pb2, draft_pb2_grpc, policy_pb2, policy_pb2_grpc
from seedspec.workers.policies import Policies, Source
from tests.policies.support import answer, gateway

Code = grpc.StatusCode


def calls_of(client, folder):
    return [
        lambda: client.update_weights(folder),
        lambda: client.update_draft_weights(folder),
        lambda: client.load_adapter("a", folder),
        lambda: client.unload_adapter("a"),
        client.pause,
        client.resume,
        client.reset_prefix_cache,
    ]


def worker_codes(verifier, drafter, folder, key=None):
    """The statuses of the workers' calls that read that folder, and of those that read none."""
    source, metadata = Source(path=str(folder)).encode(), [("authorization", f"Bearer {key}")]
    record = Policies(Source("other"), version=1).encode()
    with (
        grpc.insecure_channel(verifier.address) as one,
        grpc.insecure_channel(drafter.address) as two,
    ):
        policy, draft = policy_pb2_grpc.PolicyServiceStub(one), draft_pb2_grpc.DraftServiceStub(two)

        def code(call, request):
            return call.future(request, metadata=metadata if key else None).code()

        yield {
            code(policy.ReadFiles, policy_pb2.ReadFilesRequest(base=source)),
            code(policy.LoadBase, policy_pb2.LoadBaseRequest(source=source)),
            code(policy.LoadAdapter, policy_pb2.PolicyServiceLoadAdapterRequest(source=source)),
            code(draft.UpdateDraft, draft_pb2.UpdateDraftRequest(source=source, draft_version=1)),
        }
        yield {
            code(policy.Publish, policy_pb2.PublishRequest(policies=record)),
            code(policy.ResetPrefixCache, policy_pb2.PolicyServiceResetPrefixCacheRequest()),
            code(draft.ResetPrefixCache, draft_pb2.DraftServiceResetPrefixCacheRequest()),
        }


def test_updates_are_off_by_default(services, shelf):
    workers = services.verifier(shelf.base(0)), services.drafter(shelf.base(0))
    for call in calls_of(gateway(services, shelf, *workers).client, shelf.base(1)):
        with pytest.raises(RequestError, match=r"updates are off: .* --allow-updates"):
            call()
    assert [*worker_codes(*workers, shelf.base(1))] == [{Code.FAILED_PRECONDITION}] * 2


def test_an_ordinary_key_does_not_replace_the_admin_key(services, shelf):
    services.allow_updates(shelf.root, "admin")
    workers = services.verifier(shelf.base(0)), services.drafter(shelf.base(0))
    front = gateway(services, shelf, *workers, settings={"api_keys": ["ordinary"]})
    for key in (None, "ordinary"):
        with Client(front.address, api_key=key) as client:
            for call in calls_of(client, shelf.base(1)):
                with pytest.raises(RequestError, match="admin key") as raised:
                    call()
                assert raised.value.code is Code.UNAUTHENTICATED
        assert [*worker_codes(*workers, shelf.base(1), key)] == [{Code.UNAUTHENTICATED}] * 2
    front.client.update_weights(shelf.base(1))
    assert answer(front.client) == shelf.fresh(shelf.base(1))


def test_without_an_admin_key_updates_need_an_ordinary_one(updatable, shelf):
    front = gateway(
        updatable, shelf, updatable.verifier(shelf.base(0)), settings={"api_keys": ["k"]}
    )
    with pytest.raises(RequestError, match="send an API key"):
        front.client.pause()
    with Client(front.address, api_key="k") as client:
        client.pause()
        assert client.is_paused()


def test_nothing_outside_the_folder_is_read(services, shelf, tmp_path):
    root = tmp_path / "step"
    root.mkdir()
    (root / "link").symlink_to(shelf.base(1))
    (tmp_path / "step-1").symlink_to(shelf.base(1))
    services.allow_updates(root)
    workers = services.verifier(shelf.base(0)), services.drafter(shelf.base(0))
    client = gateway(services, shelf, *workers).client
    for path in (shelf.base(1), root / "link", "link", "../step-1", f"{root}-1", "", "a\0b"):
        for call in calls_of(client, path)[:3]:
            with pytest.raises(InvalidRequestError, match=r"leads outside|is not a path"):
                call()
        assert next(worker_codes(*workers, path)) == {Code.INVALID_ARGUMENT}
    assert answer(client) == shelf.fresh(shelf.base(0))


def test_flags_that_would_let_strangers_update_are_refused(tmp_path):
    assert UpdateAccess.of_flags(tmp_path, "key", "0.0.0.0").root == tmp_path
    for flags, cause in [
        ((tmp_path, None, "0.0.0.0"), "needs --admin-key"),
        ((tmp_path, "", "127.0.0.1"), "an admin key must be"),
        ((tmp_path / "absent", None, "127.0.0.1"), "is not a folder"),
    ]:
        with pytest.raises(StartupError, match=cause):
            UpdateAccess.of_flags(*flags)
