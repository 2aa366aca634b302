"""Clients that leave, workers that restart, and what every service tells of itself."""

import asyncio

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from seedspec import AsyncClient, Completion, InvalidRequestError, RequestError
from seedspec.errors import StartupError
from tests.support.models import LONG
from tests.support.services import ask, begin, bits, health, run, wait_until


def test_each_service_has_health_and_reflection(services, target, draft):
    verifier, drafter = services.verifier(target), services.drafter(draft)
    front = services.gateway(target, verifier, drafter)
    for service, name in [(verifier, "Verify"), (drafter, "Draft"), (front, "Generation")]:
        full_name = f"seedspec.v1.{name}Service"
        assert health(service.address) == health(service.address, full_name) == "SERVING"
        with grpc.insecure_channel(service.address) as channel:
            reflected = ProtoReflectionDescriptorDatabase(channel)
            assert full_name in reflected.get_services()
            assert reflected.FindFileContainingSymbol(full_name).service[0].method


def test_a_port_cannot_be_shared(services, target):
    with pytest.raises(StartupError, match="address already in use"):
        services.verifier(target, port=services.verifier(target).port)


@pytest.mark.parametrize("how", ["closing a stream", "a stream's deadline", "a unary deadline"])
def test_a_client_that_leaves_frees_both_workers(services, endless, how):
    verifier = services.verifier(endless, kv_cache_tokens=2 * LONG)
    drafter = services.drafter(endless, kv_cache_tokens=2 * LONG)
    front = services.gateway(endless, verifier, drafter, num_draft_tokens=1)
    scheduler = front.gateway.lanes[0].scheduler
    submitted, add = [], scheduler.add
    scheduler.add = lambda sequence: (submitted.append(sequence), add(sequence))

    if how == "closing a stream":
        pieces = front.client.stream([3], max_tokens=LONG)
        next(pieces), next(pieces)
        pieces.close()
    else:
        call = front.client.generate if "unary" in how else front.client.stream
        with pytest.raises(RequestError) as failure:
            list(call([3], max_tokens=LONG, timeout=0.5))
        assert failure.value.code is grpc.StatusCode.DEADLINE_EXCEEDED
    wait_until(lambda: verifier.is_empty and drafter.is_empty and not scheduler)
    assert submitted[0].reply.finish_reason is None


def test_a_dead_gateways_sequences_expire(services, endless):
    verifier = services.verifier(endless, kv_cache_tokens=2 * LONG, lease_seconds=0.2)
    front = services.gateway(endless, verifier)
    pieces = front.client.stream([3], max_tokens=LONG)
    next(pieces)
    front.gateway.lanes[0].verifier.release = lambda _: None  # it dies without a word
    front.stop()
    wait_until(lambda: verifier.is_empty)


@pytest.mark.parametrize("role", ["verifier", "drafter"])
def test_a_worker_restarted_mid_stream_changes_nothing(services, endless, role):
    workers = {"verifier": services.verifier(endless), "drafter": services.drafter(endless)}
    client = services.gateway(endless, **workers).client
    request = ask([3], seed=4, max_tokens=1500)
    finish = begin(client, request)
    workers[role].stop()
    assert not workers[role].is_empty
    successor = getattr(services, role)(endless, port=workers[role].port)
    assert bits(finish()) == bits(request.send(client))
    wait_until(lambda: client.generate([3], max_tokens=9).usage.accepted_draft_tokens)
    wait_until(lambda: successor.is_empty)


def test_a_verifier_lost_for_good_is_an_error_and_not_an_ending(services, endless):
    verifier = services.verifier(endless, kv_cache_tokens=2 * LONG)
    front = services.gateway(endless, verifier, wait=0.2)
    pieces = front.client.stream([3], max_tokens=LONG)
    next(pieces)
    verifier.stop()
    with pytest.raises(RequestError, match="the verifier is gone") as failure:
        list(pieces)
    assert failure.value.code is grpc.StatusCode.UNAVAILABLE
    assert health(front.address) == "NOT_SERVING"


def test_a_verifier_that_returns_with_other_weights_is_refused(services, target, draft, caplog):
    verifier = services.verifier(target)
    front = services.gateway(target, verifier, wait=0.2)
    verifier.stop()
    services.verifier(draft, port=verifier.port)
    with pytest.raises(RequestError, match="the verifier is gone"):
        front.client.generate("Hello")
    wait_until(lambda: "differs from the one being served in weights" in caplog.text)


def test_the_async_client_gives_the_same_replies(speculative):
    request = ask([{"role": "user", "content": "Hello"}], seed=3, max_tokens=30)

    async def main():
        async with AsyncClient(speculative.address) as client:
            with pytest.raises(InvalidRequestError, match="top_p"):
                await client.generate("Hello", top_p=2)
            pieces = [p async for p in client.stream(request.prompt, **request.parameters)]
            return Completion.join(pieces), *await asyncio.gather(
                request.send(client), client.model()
            )

    streamed, whole, model = run(main())
    assert bits(streamed) == bits(whole) == bits(request.send(speculative))
    assert model == speculative.model()
    assert model.fingerprint == whole.fingerprint
