"""New weights on a live server."""

import json
import os
from pathlib import Path

import grpc
import pytest
import torch
from safetensors.torch import load_file, save_file

from seedspec import InvalidRequestError, RequestError
from seedspec.model.files import TOKENIZER_FILES
from tests.policies.support import ASK, NAME, Underway, answer, bases_of, gateway, network
from tests.support import models, tokenizers
from tests.support.cluster import metric
from tests.support.services import Services, bits, wait_until

IN_PLACE = pytest.mark.parametrize("in_place", [False, True])


@IN_PLACE
def test_an_update_gives_a_fresh_servers_bits_and_frees_the_old_base(updatable, shelf, in_place):
    verifier = updatable.verifier(shelf.base(0), update_in_place=in_place)
    front = gateway(updatable, shelf, verifier, updatable.drafter(shelf.base(0)))
    fingerprints = set()
    for step in (1, 2, 2, 0):
        model = front.client.update_weights(shelf.base(step), weight_version=f"v{step}")
        assert answer(front.client) == shelf.fresh(shelf.base(step))
        assert model == front.client.model()
        assert model.weight_version == f"v{step}"
        fingerprints.add(model.fingerprint)
    assert len(fingerprints) == 3
    assert ASK.send(front.client).usage.cached_tokens > 0
    wait_until(lambda: bases_of(verifier) == 1)
    wait_until(lambda: verifier.engine.cache.kept_pages == (40 + 40 - 1) // 16)  # none is stale
    assert metric(front.url, "seedspec_update_duration_seconds_count", error_type="") == 4


def test_the_folders_own_template_and_ends_are_served(updatable, shelf):
    folder = Path(models.save(network(1), shelf.new_folder(), template="{{ 'new' }}"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(99)]}))
    front, chat = (
        gateway(updatable, shelf, updatable.verifier(shelf.base(0))),
        [{"role": "u", "content": ""}],
    )
    old = Underway(front)
    front.client.update_weights(folder)
    fresh = updatable.gateway(str(folder), updatable.verifier(str(folder)), settings=NAME)
    ours, theirs = (it.client.generate(chat, **ASK.parameters) for it in (front, fresh))
    assert bits(ours) == bits(theirs)
    assert ours.finish_reason == "stop"
    assert old.finish() == shelf.fresh(shelf.base(0))


def test_a_folder_without_a_tokenizer_keeps_the_starting_one(updatable, shelf):
    folder = shelf.copy(shelf.base(1))
    for name in TOKENIZER_FILES:
        (folder / name).unlink(missing_ok=True)
    front = gateway(updatable, shelf, updatable.verifier(shelf.base(0)))
    front.client.update_weights(folder.name)  # from the root
    assert answer(front.client) == shelf.fresh(shelf.base(1))


@pytest.mark.parametrize("kv_cache_tokens", [None, 1024])
def test_another_dtype_is_served_as_a_fresh_server_would(updatable, shelf, kv_cache_tokens):
    folder = models.save(network(1), shelf.new_folder(), torch.float32)
    verifier = updatable.verifier(shelf.base(0), kv_cache_tokens=kv_cache_tokens)
    front = gateway(updatable, shelf, verifier)
    for each in (folder, shelf.base(2)):
        front.client.update_weights(each)
        assert answer(front.client) == shelf.fresh(each)
        assert (
            front.gateway.lanes[0].verifier.info.num_pages == verifier.engine.cache.pages.num_pages
        )


def test_replies_finish_on_their_own_bases_and_a_third_waits_for_room(updatable, shelf, pool):
    verifier = updatable.verifier(shelf.base(0))
    front = gateway(updatable, shelf, verifier)
    first = Underway(front)
    front.client.update_weights(shelf.base(1))
    second = Underway(front)
    _poison(UP, torch.nan)(spoilt := shelf.copy(shelf.base(2)))
    with pytest.raises(InvalidRequestError, match="is not finite"):
        front.client.update_weights(spoilt, abort=True)
    third = pool.submit(front.client.update_weights, shelf.base(2))
    wait_until(lambda: front.gateway._holds.leaving)
    assert answer(front.client) == shelf.fresh(shelf.base(1))
    assert (bases_of(verifier), third.done()) == (2, False)

    assert first.finish() == shelf.fresh(shelf.base(0))
    third.result()
    assert answer(front.client) == shelf.fresh(shelf.base(2))
    assert second.finish() == shelf.fresh(shelf.base(1))


def test_a_swap_in_place_drains_every_gateway_and_new_requests_wait(updatable, shelf, pool):
    verifier = updatable.verifier(shelf.base(0), update_in_place=True)
    ours, other = (gateway(updatable, shelf, verifier) for _ in range(2))
    old = Underway(other)
    update = pool.submit(ours.client.update_weights, shelf.base(1))
    wait_until(lambda: other.gateway._holds.leaving)
    new = pool.submit(answer, other.client)
    wait_until(lambda: len(other.gateway._hold_of) == 2)
    assert other.gateway.ready
    assert (bases_of(verifier), update.done()) == (1, False)

    assert old.finish() == shelf.fresh(shelf.base(0))
    assert new.result() == shelf.fresh(shelf.base(1))
    update.result()


def test_a_base_that_does_not_fit_beside_the_old_one_takes_its_place(updatable, shelf, pool):
    verifier = updatable.verifier(shelf.base(0))
    verifier.engine.origin.platform.available_memory = lambda: 1 << 20
    front = gateway(updatable, shelf, verifier)
    old = Underway(front)
    update = pool.submit(front.client.update_weights, shelf.base(1))
    wait_until(lambda: front.gateway._holds.leaving)
    assert old.finish() == shelf.fresh(shelf.base(0))
    update.result()
    assert answer(front.client) == shelf.fresh(shelf.base(1))

    wider = models.save(network(1), shelf.new_folder(), torch.float32)
    with pytest.raises(InvalidRequestError, match="not enough memory"):
        front.client.update_weights(wider)
    assert answer(front.client) == shelf.fresh(shelf.base(1))


def test_a_swap_whose_folder_changes_midway_brings_the_old_base_back(updatable, shelf, pool):
    front = gateway(updatable, shelf, updatable.verifier(shelf.base(0), update_in_place=True))
    old, folder = Underway(front), shelf.copy(shelf.base(1))
    update = pool.submit(front.client.update_weights, folder)
    wait_until(lambda: front.gateway._holds.leaving)
    os.truncate(folder / "model.safetensors", 50_000)
    assert old.finish() == shelf.fresh(shelf.base(0))
    with pytest.raises(InvalidRequestError, match="it changed while it was being loaded"):
        update.result()
    assert answer(front.client) == shelf.fresh(shelf.base(0))


@IN_PLACE
def test_the_caller_may_have_replies_aborted(updatable, shelf, in_place):
    front = gateway(updatable, shelf, updatable.verifier(shelf.base(0), update_in_place=in_place))
    old = Underway(front)
    front.client.update_weights(shelf.base(1), abort=True)
    with pytest.raises(RequestError, match="aborted by an update of the weights") as raised:
        old.finish()
    assert raised.value.code is grpc.StatusCode.ABORTED
    assert answer(front.client) == shelf.fresh(shelf.base(1))


def _edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")


def _poison(name, value):
    return lambda it: _edit_tensors(it, lambda tensors: tensors[name].view(-1)[-1:].fill_(value))


def _link_out(name):
    def spoil(folder):
        outside = folder.parent.parent / f"{folder.name}-{name}"
        (folder / name).rename(outside)
        (folder / name).symlink_to(outside)

    return spoil


def _index_out(folder):
    _link_out("model.safetensors")(folder)
    index = {"weight_map": {"a": str((folder / "model.safetensors").readlink())}}
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _pipe(folder):
    (folder / "config.json").unlink()
    os.mkfifo(folder / "config.json")


def _rename_token(folder):
    tokenizer = tokenizers.TOKENIZER.to_str()
    last = tokenizers.TOKENIZER.id_to_token(tokenizers.BOS)
    (folder / "tokenizer.json").write_text(tokenizer.replace(last, "<other>"))


def _edit_tokenizer(edit):
    def spoil(folder):
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        edit(tokenizer)
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    return spoil


UP = "model.layers.1.mlp.up_proj.weight"
FAULTS = [
    (lambda it: os.truncate(it / "model.safetensors", 50_000), "its header implies"),
    (lambda it: (it / "model.safetensors").unlink(), "has no model.safetensors"),
    (lambda it: (it / "config.json").unlink(), "has no config.json"),
    (lambda it: (it / "config.json").write_text("{"), "cannot read config.json"),
    (lambda it: _edit_tensors(it, lambda tensors: tensors.pop(UP)), f"lacks the tensor {UP}"),
    (lambda it: _edit_tensors(it, lambda t: t.update({UP: t[UP][1:].clone()})), "has the shape"),
    (_poison(UP, torch.nan), f"{UP} of model .* is not finite"),
    (_poison(UP, -torch.inf), "is not finite"),
    (_poison("model.norm.weight", torch.inf), "model.norm.weight of model .* is not finite"),
    (lambda it: models.edit_config(it, num_hidden_layers=1), "number of layers: 1, and not 2"),
    (lambda it: models.edit_config(it, intermediate_size=64), "layers' shapes"),
    (lambda it: models.edit_config(it, model_type="qwen2"), "model_type: qwen2, and not llama"),
    (lambda it: models.edit_config(it, max_position_embeddings=64), "a context of 64 tokens"),
    (_rename_token, "has another tokenizer"),
    (_edit_tokenizer(lambda it: it.update(decoder=None)), "has another tokenizer"),
    (_edit_tokenizer(lambda it: it["added_tokens"][0].update(special=False)), "another tokenizer"),
    (lambda it: (it / "chat_template.jinja").write_text("{% if"), "the chat template"),
    (_link_out("model.safetensors"), "leads outside --allow-updates"),
    (_link_out("tokenizer.json"), "leads outside --allow-updates"),
    (_index_out, "leads outside --allow-updates"),
    (_pipe, "not a regular file"),
]


@IN_PLACE
def test_a_bad_checkpoint_is_refused_by_its_cause_and_nothing_is_harmed(shelf, in_place):
    with Services().allow_updates(shelf.root) as services:
        verifier = services.verifier(shelf.base(0), update_in_place=in_place)
        front = gateway(services, shelf, verifier)
        backend, old = verifier.engine.backend, Underway(front)
        for spoil, cause in FAULTS:
            spoil(folder := shelf.copy(shelf.base(1)))
            with pytest.raises(InvalidRequestError, match=f"^path: .*{cause}"):
                front.client.update_weights(folder, abort=True)
        for path, cause in [(shelf.adapter(1), "load it as one"), ("absent", "is not a folder")]:
            with pytest.raises(InvalidRequestError, match=cause):
                front.client.update_weights(path)
        assert verifier.engine.backend is backend
        assert old.finish() == answer(front.client) == shelf.fresh(shelf.base(0))


def test_replay_proves_the_current_policys_receipts_and_names_anothers(updatable, shelf):
    client = gateway(updatable, shelf, updatable.verifier(shelf.base(0))).client
    old = ASK.send(client)
    client.update_weights(shelf.base(1))
    assert client.replay(ASK.send(client).receipt).proved
    weights = json.loads(old.receipt)["fingerprint_parts"]["weights"]
    with pytest.raises(RequestError, match=f"needs the policy with the weights {weights} and no"):
        client.replay(old.receipt)
    client.update_weights(shelf.base(0))
    assert client.replay(old.receipt).proved
