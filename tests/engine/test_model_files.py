"""Files that change under a worker, folders with two sets of weights, and malformed files."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from gateway.text.codec import TextCodec
from seedspec.errors import StartupError
from seedspec.model.files import ModelFiles
from seedspec.model.vocabulary import Vocabulary
from seedspec_engine import loading, tensor_file
from seedspec_engine.checkpoint import Checkpoint
from tests.support import models, tokenizers
from tests.support.services import ask, bits, engine
from tests.support.speculators import Speculator

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
HEAD = "lm_head.weight", tokenizers.VOCAB_SIZE, models.LLAMA["hidden_size"]


@pytest.fixture
def folder(target, tmp_path):
    return shutil.copytree(target, tmp_path / "model")


def parts(folder, **options):
    return engine(str(folder), **options).info.fingerprint_parts


def checkpoint_of(folder):
    return Checkpoint(ModelFiles.locate(str(folder)))


def test_overwriting_the_weights_changes_no_reply(services, folder, draft):
    name, request = str(folder), ask("Hello", seed=1, max_tokens=4)
    verifier = services.verifier(name, backend="reference", prefix_cache=False)
    client = services.gateway(name, verifier).client
    before = bits(request.send(client))
    shutil.copyfile(Path(draft) / WEIGHTS, folder / WEIGHTS)
    assert bits(request.send(client)) == before


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_loaded_worker_holds_no_file(folder, tmp_path, backend):
    """So that truncating one can't end it, and removing one frees its space."""
    config = loading.EngineConfig(Speculator().save(tmp_path / "mlp"), backend, device="cpu")
    loaded = engine(str(folder), backend=backend), loading.load_speculator(config)
    opened = [os.path.realpath(it) for it in Path("/proc/self/fd").iterdir()]
    assert str(tmp_path) not in Path("/proc/self/maps").read_text() + str(opened), loaded


@pytest.mark.parametrize("change", ["overwritten", "truncated", "overwritten with its old time"])
def test_weights_that_change_while_they_load_are_refused(folder, draft, change):
    path, checkpoint = folder / WEIGHTS, checkpoint_of(folder)
    os.utime(path, (1, 1))
    first = checkpoint.read(*HEAD)
    expected = first.clone()
    for name in ("model.norm.weight", "model.layers.0.input_layernorm.weight"):
        checkpoint.read(name, HEAD[2])
    path.write_bytes(b"" if change == "truncated" else (Path(draft) / WEIGHTS).read_bytes())
    if "old time" in change:
        os.utime(path, (1, 1))
    with pytest.raises(StartupError, match=f"{WEIGHTS} .* changed while it was being loaded"):
        checkpoint.read(*HEAD), checkpoint.digest()  # the self-check reads it twice too
    assert torch.equal(first, expected)


def test_a_file_that_is_renamed_over_the_weights_is_not_mixed_in(folder, target, draft):
    checkpoint = checkpoint_of(folder)
    checkpoint.read("model.norm.weight", HEAD[2])
    Path(shutil.copy(Path(draft) / WEIGHTS, folder / "new")).replace(folder / WEIGHTS)
    assert torch.equal(checkpoint.read(*HEAD), load_file(Path(target) / WEIGHTS)[HEAD[0]])


def test_a_tensor_of_many_chunks_is_read_whole(folder, monkeypatch):
    monkeypatch.setattr(tensor_file, "_CHUNK_BYTES", 1001)
    assert torch.equal(checkpoint_of(folder).read(*HEAD), load_file(folder / WEIGHTS)[HEAD[0]])


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_stack_of_experts_is_copied_once(tmp_path, monkeypatch, backend):
    built = models.llama("gpt_oss", num_local_experts=6, num_experts_per_tok=2)
    model, copies, read = models.save(built, tmp_path), Counter(), tensor_file.TensorFile.read

    def counted(file, stored, readers):
        copies[stored] += 1
        return read(file, stored, readers)

    monkeypatch.setattr(tensor_file.TensorFile, "read", counted)
    engine(model, backend=backend)
    assert any(len(stored.shape) == 3 for stored in copies)
    assert set(copies.values()) == {1}


def test_the_config_that_is_hashed_is_the_one_that_is_run(folder, monkeypatch):
    expected, open_model = parts(folder), loading.open_model

    def open_and_edit(*arguments, **options):
        model = open_model(*arguments, **options)
        models.edit_config(folder, rms_norm_eps=0.5)
        return model

    monkeypatch.setattr(loading, "open_model", open_and_edit)
    assert parts(folder) == expected


def test_the_tokenizer_that_is_hashed_is_the_one_that_is_run(folder):
    expected = TextCodec(ModelFiles.locate(str(folder))).fingerprint_parts
    files = ModelFiles.locate(str(folder))
    Vocabulary.load(files)
    tokenizers.save(folder, tokenizers.byte_level(["other"]), template="other")
    assert TextCodec(files).fingerprint_parts == expected


@pytest.mark.parametrize(
    ("shards", "warning"),
    [("removed", "is missing"), ("stale", "they differ in the tensor"), ("the same", None)],
)
def test_unsharded_weights_come_first_as_in_transformers(tmp_path, caplog, shards, warning):
    built, folder = models.llama(), tmp_path / "both"
    models.save(built, folder, max_shard_size="150KB")
    if shards != "the same":
        built.model.norm.weight[-1] += 1
    alone = models.save(built, tmp_path / "alone")
    if shards == "removed":
        models.save(built, folder)
    else:
        shutil.copy(Path(alone) / WEIGHTS, folder)
    theirs = AutoModelForCausalLM.from_pretrained(folder)
    assert torch.equal(theirs.model.norm.weight, built.model.norm.weight)
    assert parts(folder)["weights"] == parts(alone)["weights"]
    assert (f"has both {WEIGHTS} and {INDEX}" in caplog.text) == bool(warning)
    assert (warning or "") in caplog.text


def test_the_config_may_name_the_weights_as_in_transformers(folder, draft):
    shutil.copy(Path(draft) / WEIGHTS, folder / "other.safetensors")
    models.edit_config(folder, transformers_weights="other.safetensors")
    theirs = AutoModelForCausalLM.from_pretrained(folder)
    assert torch.equal(checkpoint_of(folder).read(*HEAD), theirs.lm_head.weight)
    assert parts(folder)["weights"] == parts(draft)["weights"]


def with_header(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def tensor(shape, *offsets):
    return {"dtype": "F32", "shape": shape, "data_offsets": offsets}


NO_MAP = "its weight_map does not map tensors to file names"


@pytest.mark.parametrize(
    ("filename", "content", "cause"),
    [
        (INDEX, {"weight_map": None}, NO_MAP),
        (INDEX, {"weight_map": ["a"]}, NO_MAP),
        (INDEX, {"weight_map": {"a": 1, "b": ["c"]}}, NO_MAP),
        (INDEX, {}, NO_MAP),
        (INDEX, {"weight_map": {"a": "b\n\0" + "c" * 999}}, r"has no b \\x00c"),
        (INDEX, b"[" * 100_000, "recursion"),
        (WEIGHTS, b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (WEIGHTS, b"", "cut short"),
        (WEIGHTS, with_header([]), "header is malformed"),
        (WEIGHTS, with_header({"a": tensor([-1], 0, 0)}), "is not a size"),
        (WEIGHTS, with_header({it: tensor([1], 0, 4) for it in "ab"}, bytes(8)), "overlap"),
        (WEIGHTS, with_header({"a": tensor([2**40], 0, 2**42)}), "its header implies"),
        (
            WEIGHTS,
            with_header({HEAD[0]: tensor(HEAD[1:], 0, 4)}, bytes(4)),
            "does not fit its shape",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_weights_are_named(folder, filename, content, cause):
    (folder / WEIGHTS).unlink()
    (folder / filename).write_bytes(
        content if type(content) is bytes else json.dumps(content).encode()
    )
    with pytest.raises(StartupError, match=cause) as error:
        checkpoint_of(folder).read(*HEAD)
    assert str(error.value).isprintable()


def test_empty_tensors_and_scalars_may_be_stored_too(folder, target):
    extra = {"empty": torch.ones(0, 3, dtype=torch.bfloat16), "scalar": torch.tensor(1)}
    save_file(load_file(Path(target) / WEIGHTS) | extra, folder / WEIGHTS)
    assert parts(folder) == parts(target)


@pytest.mark.parametrize("name", ["~nobody-has-this-name/model", "/" + "a" * 999, ""])
def test_a_name_that_is_no_path_is_named(name):
    with pytest.raises(StartupError, match="is not a folder"):
        ModelFiles.locate(name)
