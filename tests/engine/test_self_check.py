"""The start-up self-check passes sound kernels, and names each kind of fault."""

from dataclasses import replace

import pytest
import torch

from seedspec.errors import StartupError
from seedspec.workers.sampling import Stream
from seedspec_engine.backends.cpu import backend as cpu
from seedspec_engine.backends.cpu import packing, slots
from seedspec_engine.backends.reference import exact
from seedspec_engine.loading import EngineConfig, load_speculator
from seedspec_engine.self_check import SelfCheckError
from tests.support import models
from tests.support.services import engine
from tests.support.speculators import Speculator


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (models.qwen3, {}),
        (models.mistral, {"quantize": "int8", "kv_cache_tokens": 16}),
        (models.gpt2, {"backend": "reference"}),
    ],
)
def test_sound_kernels_pass_and_keep_their_fingerprint(tmp_path, build, options):
    model = models.save(build(), tmp_path)
    checked, unchecked = (engine(model, self_check=on, **options) for on in (True, False))
    assert checked.info.fingerprint_parts == unchecked.info.fingerprint_parts


def fails(model, **options):
    with pytest.raises(SelfCheckError) as error:
        engine(model, self_check=True, **options)
    return str(error.value)


def test_pytorchs_own_matmul_fails(target, monkeypatch):
    monkeypatch.setattr(exact, "linear", torch.nn.functional.linear)
    assert "a row has other bits in" in fails(target, backend="reference")


@pytest.mark.parametrize(
    ("is_faulty", "finding"),
    [
        (lambda segments: len(segments) > 1, "other bits in a batch than alone"),
        (lambda segments: segments[0].start > 0, "other bits in chunks than whole"),
        (
            lambda segments: (
                segments[0].start < 64 < segments[0].start + len(segments[0].tokens) < 66
            ),
            "in chunks",
        ),
        (lambda segments: [len(it.tokens) for it in segments] == [3, 1, 5], "in a batch"),
    ],
    ids=["batched", "chunked", "across the end of a block", "only in the whole model"],
)
def test_one_bit_that_depends_on_the_batch_fails(target, monkeypatch, is_faulty, finding):
    step = cpu.CpuBackend.step

    def faulty(self, segments, **options):
        outputs = step(self, segments, **options)
        if is_faulty(segments):
            outputs[-1].hidden_states.view(torch.int32)[-1:, -1] ^= 1
        return outputs

    monkeypatch.setattr(cpu.CpuBackend, "step", faulty)
    assert finding in fails(target)


def test_a_kernel_that_is_wrong_in_every_batch_alike_fails(target, monkeypatch):
    monkeypatch.setattr(packing, "_rope", lambda _: None)
    assert "its hidden states are" in fails(target)


def test_another_noise_stream_fails(target, monkeypatch):
    configure = slots._configure

    def faulty(held, sampling, context):
        configure(held, sampling, replace(context, stream=Stream.DRAFT))

    monkeypatch.setattr(slots, "_configure", faulty)
    assert "its noise picks other tokens" in fails(target)


def test_a_speculator_is_checked_too(tmp_path, monkeypatch):
    config = EngineConfig(Speculator().save(tmp_path), device="cpu", quantize="int8")
    assert load_speculator(config).shape.num_stages == 4
    monkeypatch.setattr(packing, "_floats", lambda vector: (9 * vector()).tolist())
    with pytest.raises(SelfCheckError, match="its logprobs are"):
        load_speculator(config)


def test_kernels_that_cannot_start_say_why_in_one_line(target, monkeypatch):
    def step(*_, **__):
        raise RuntimeError("Failed to find\nC compiler.")

    monkeypatch.setattr(cpu.CpuBackend, "step", step)
    assert fails(target).endswith("kernels failed: RuntimeError: Failed to find C compiler.")


def test_weights_that_are_not_finite_are_blamed_on_the_model(tmp_path):
    built = models.llama()
    built.model.norm.weight[0] = torch.nan
    with pytest.raises(StartupError, match=f"model '{tmp_path}' gives logits that are not finite"):
        engine(models.save(built, tmp_path), self_check=True)
