"""Adapters by name, on a live server. tests/engine has their arithmetic."""

import asyncio
import json

import grpc
import pytest
from safetensors.torch import load_file, save_file

from gateway.policies import updates
from seedspec import AsyncClient, InvalidRequestError, RequestError
from seedspec.errors import StartupError
from seedspec.model.files import ADAPTER_WEIGHTS
from tests.policies.support import ASK, Underway, answer, gateway, network
from tests.support.cluster import metric
from tests.support.services import run, wait_until


@pytest.fixture
def verifier(updatable, shelf):
    return updatable.verifier(shelf.base(0))


@pytest.fixture
def front(updatable, shelf, verifier):
    return gateway(updatable, shelf, verifier)


def test_an_adapter_has_its_own_bits_and_pages_on_whichever_base_is_current(front, shelf):
    client, plain = front.client, ASK.send(front.client)
    model = client.load_adapter("tuned", shelf.adapter(1))
    assert client.models() == [client.model(), model]
    assert (model.parent, metric(front.url, "seedspec_adapters")) == ("base", 1)
    adapted = client.generate(ASK.prompt, model="tuned", **ASK.parameters)
    assert (adapted.fingerprint, adapted.usage.cached_tokens) == (model.fingerprint, 0)
    assert adapted.token_ids != plain.token_ids
    for step in (0, 1):
        client.update_weights(shelf.base(step))
        assert answer(client, "tuned") == shelf.fresh(shelf.base(step), shelf.adapter(1))
        assert answer(client, "base") == shelf.fresh(shelf.base(step))


def test_an_adapter_loads_though_a_trainer_has_taken_memory_that_the_pool_has_yet_to_use(
    front, verifier, shelf
):
    platform = verifier.engine.origin.platform
    platform.available_memory = lambda: platform.working_bytes
    with pytest.raises(InvalidRequestError, match="not enough memory"):
        front.client.load_adapter("tuned", shelf.adapter(1))
    platform.available_memory = lambda: platform.working_bytes + (1 << 20)
    front.client.load_adapter("tuned", shelf.adapter(1))
    assert answer(front.client, "tuned") == shelf.fresh(shelf.base(0), shelf.adapter(1))


def test_replies_finish_on_an_adapter_that_is_replaced_or_unloaded(front, verifier, shelf):
    client = front.client
    client.load_adapter("tuned", shelf.adapter(1))
    first = Underway(front, "tuned")
    with pytest.raises(InvalidRequestError, match="loaded already"):
        client.load_adapter("tuned", shelf.adapter(2))
    client.load_adapter("tuned", shelf.adapter(2), replace=True)
    second = Underway(front, "tuned")
    client.unload_adapter("tuned")
    for call in (lambda: answer(client, "tuned"), lambda: client.unload_adapter("tuned")):
        with pytest.raises(
            RequestError, match=r"'tuned' is not served here|no adapter is loaded as 'tuned'"
        ) as raised:
            call()
        assert raised.value.code is grpc.StatusCode.NOT_FOUND
    assert first.finish() == shelf.fresh(shelf.base(0), shelf.adapter(1))
    assert second.finish() == shelf.fresh(shelf.base(0), shelf.adapter(2))
    wait_until(lambda: not (verifier.engine.residents.adapters or verifier.engine.cache.kept_pages))


def test_an_adapter_with_a_copy_of_the_head_runs_only_on_a_base_that_has_it(front, shelf):
    client, folder = front.client, shelf.copy(shelf.adapter(1))
    copy = {"base_model.model.lm_head.base_layer.weight": network(1).lm_head.weight.bfloat16()}
    save_file(load_file(folder / ADAPTER_WEIGHTS) | copy, folder / ADAPTER_WEIGHTS)
    with pytest.raises(InvalidRequestError, match="a copy of lm_head that differs"):
        client.load_adapter("tuned", str(folder))
    client.update_weights(shelf.base(1))
    client.load_adapter("tuned", str(folder))
    assert answer(client, "tuned") == shelf.fresh(shelf.base(1), str(folder))
    client.update_weights(shelf.base(0))
    with pytest.raises(RequestError, match="a copy of lm_head that differs"):
        answer(client, "tuned")
    assert answer(client) == shelf.fresh(shelf.base(0))


def test_names_and_their_number_are_limited(front, shelf, monkeypatch):
    monkeypatch.setattr(updates, "MAX_ADAPTERS", 1)
    front.client.load_adapter("org/α 1", shelf.adapter(1))  # noqa: RUF001
    causes = {"": "printable", "a\nb": "printable", "a" * 257: "printable", "base": "the base"}
    for name, cause in (causes | {"second": "1 adapters are loaded"}).items():
        with pytest.raises(InvalidRequestError, match=f"^name: .*{cause}"):
            front.client.load_adapter(name, shelf.adapter(1))


def test_a_gateway_refuses_a_starting_adapter_with_the_bases_name(services, shelf):
    verifier = services.verifier(shelf.base(0), lora_modules={"base": shelf.adapter(1)})
    with pytest.raises(StartupError, match="an adapter named 'base', as the base is"):
        gateway(services, shelf, verifier)


def test_a_receipt_names_its_adapter_and_replay_finds_it_under_any_name(front, shelf):
    client = front.client
    digest = client.load_adapter("tuned", shelf.adapter(1)).fingerprint_parts["adapter"]
    receipt = client.generate(ASK.prompt, model="tuned", **ASK.parameters).receipt
    assert json.loads(receipt)["model"] == "tuned"
    client.load_adapter("tuned", shelf.adapter(2), replace=True)
    with pytest.raises(RequestError, match=f"the adapter {digest}, which was served as 'tuned'"):
        client.replay(receipt)
    client.load_adapter("other", shelf.copy(shelf.adapter(1)))
    assert client.replay(receipt).proved


def test_the_async_client_has_every_call(front, shelf):
    async def cycle():
        async with AsyncClient(front.address) as client:
            await client.pause("wait", clear_cache=True)
            base = await client.update_weights(shelf.base(1))
            adapter = await client.load_adapter("tuned", shelf.adapter(1))
            reply = asyncio.create_task(client.generate([5], model="tuned", max_tokens=2))
            assert await client.is_paused()
            assert await client.models() == [base, adapter]
            await client.resume()
            assert (await reply).fingerprint == adapter.fingerprint
            await client.unload_adapter("tuned")
            await client.reset_prefix_cache()
            assert await client.models() == [base]
            with pytest.raises(RequestError, match="there is no drafter"):
                await client.update_draft_weights(shelf.base(1))

    run(cycle())
