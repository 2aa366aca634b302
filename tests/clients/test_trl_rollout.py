"""`seedspec.trl` under TRL's own GRPOTrainer, on a generated model."""

import json
import os
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import save
from transformers import TrainerCallback

from seedspec import LLM, SeedspecError
from seedspec.trl import Rollout
from tests.clients.trl_training import make_trainer
from tests.support import models
from tests.support.ports import reserved_port
from tests.support.services import HOST

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")

MODES = pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.save(models.llama(), tmp_path_factory.mktemp("model"), torch.float32)


@pytest.fixture
def client(services, model, tmp_path):
    return services.allow_updates(tmp_path).serve(model).client


def adapter(lora):
    return LoraConfig(r=4, target_modules="all-linear") if lora else None


def weights(trainer):
    return save({name: it.detach() for name, it in trainer.model.named_parameters()})


def completions(trainer):
    return [tuple(ids) for batch in trainer.batches for ids in batch["completion_ids"]]


@MODES
def test_it_samples_from_the_trainers_weights_as_the_trainer_would(client, model, tmp_path, lora):
    settings = {"temperature": 0.7, "top_k": 40, "generation_kwargs": {"eos_token_id": [9, 10]}}
    trainer = make_trainer(model, None, tmp_path, adapter(lora), **settings)
    rollout = Rollout(client)

    @torch.no_grad()
    def compared(prompts, trainer):
        batch = rollout(prompts, trainer)
        assert batch["prompt_ids"] == trainer._tokenize_prompts(prompts)[0]
        for prompt, ids, logprobs in zip(*batch.values(), strict=True):
            logits = trainer.model(torch.tensor([prompt + ids[:-1]])).logits[0, -len(ids) :] / 0.7
            logits[logits < logits.topk(40).values[:, -1:]] = -torch.inf
            own = logits.log_softmax(-1)[range(len(ids)), ids]
            assert logprobs == pytest.approx(own.tolist(), abs=2e-3)
            assert len(ids) == 6 or ids[-1] in (9, 10)
        return batch

    trainer.rollout, before = compared, weights(trainer)
    trainer.train()
    assert len(trainer.batches) == 4
    assert weights(trainer) != before
    assert [it.name.rpartition("-")[0] for it in (tmp_path / "_policies").iterdir()] == ["policy-3"]


@MODES
def test_a_run_repeats_with_evaluation_and_from_a_checkpoint(client, model, tmp_path, lora):
    def trained(name, checkpoint=None, **settings):
        accumulation = {"gradient_accumulation_steps": 2, "steps_per_generation": 1}
        trainer = make_trainer(
            model, Rollout(client), tmp_path / name, adapter(lora), **accumulation, **settings
        )
        # A DataLoader draws from the generator that TRL shuffles each batch with.
        trainer.evaluate = torch.random.fork_rng(devices=[])(trainer.evaluate)
        trainer.train(checkpoint)
        return trainer

    def for_training(trainer):
        return [batch for batch in trainer.batches if batch["is_training"]]

    update = "load_adapter" if lora else "update_weights"
    with mock.patch.object(client, update, wraps=getattr(client, update)) as updates:
        first = trained("a", save_strategy="steps", save_steps=2)
    assert (updates.call_count, len(first.batches)) == (4, 8)
    assert len(set(completions(first))) == 32
    assert weights(trained("b", str(tmp_path / "a/checkpoint-2"))) == weights(first)
    evaluated = trained("c", eval_strategy="steps", eval_steps=1)
    assert len(set(completions(evaluated))) == 32 + 4 * 4
    assert for_training(evaluated) == first.batches
    assert not set(completions(trained("d", seed=1, max_steps=1))) & set(completions(first))


def test_weights_that_change_within_a_step_are_pushed(client, model, tmp_path):
    trainer = make_trainer(model, Rollout(client), tmp_path)
    trainer.evaluate()
    before = client.model().fingerprint
    trainer.model.lm_head.weight.data[3, 0] += 1e-3
    trainer.evaluate()
    assert client.model().fingerprint != before


def test_a_reply_from_another_policy_is_refused(client, model, tmp_path):
    trainer = make_trainer(model, Rollout(client), tmp_path)
    trainer.evaluate()
    client.update_weights(models.save(models.blurred(models.llama()), tmp_path / "other"))
    with pytest.raises(SeedspecError, match="someone else has updated"):
        trainer.evaluate()


def test_a_setting_that_it_cannot_follow_is_named(client, model, tmp_path):
    trainer = make_trainer(model, Rollout(client), tmp_path, generation_kwargs={"typical_p": 0.5})
    with pytest.raises(SeedspecError, match="typical_p"):
        trainer.train()
    trainer.tools = [len]
    with pytest.raises(SeedspecError, match="tools"):
        trainer.rollout(["Hello"], trainer)


@MODES
def test_killed_services_change_no_weight(target, tmp_path, lora):
    class Killing(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            for service in {1: ["verify"], 3: ["gateway", "verify"]}.get(state.global_step, []):
                os.kill(llm.pids[service], signal.SIGKILL)

    with LLM(target, threads=1, kv_cache_tokens=2048) as llm:  # in bf16, and the trainer is in fp32
        calm = make_trainer(target, Rollout(llm), tmp_path, adapter(lora))
        calm.train()
        killed = make_trainer(target, Rollout(llm), tmp_path, adapter(lora))
        killed.add_callback(Killing())
        killed.train()
    assert weights(killed) == weights(calm)


@MODES
def test_a_step_that_changes_nothing_leaves_a_restart_its_folder(services, model, tmp_path, lora):
    verifier = services.allow_updates(tmp_path).verifier(model)
    client = services.gateway(model, verifier, wait=5.0).client
    rollout = Rollout(client, patience=5.0)
    trainer = make_trainer(model, rollout, tmp_path, adapter(lora), learning_rate=0.0, max_steps=2)
    trainer.train()
    asked = {"model": "trained" if lora else None, "seed": 1, "max_tokens": 4, "logprobs": 0}
    before = client.generate("Hello", **asked).logprobs
    verifier.stop()
    services.verifier(model, verifier.port)
    assert client.generate("Hello", **asked).logprobs == before


def test_several_processes_share_the_batch_of_one(client, model, tmp_path):
    alone = make_trainer(model, Rollout(client), tmp_path, max_steps=1)
    alone.train()
    command = [sys.executable, "-m", "tests.clients.trl_training", model, client.address, tmp_path]
    with reserved_port(HOST) as port:
        group = {"MASTER_ADDR": HOST, "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
        group |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
        ranks = [
            subprocess.Popen(command, env={**os.environ, **group, "RANK": it, "LOCAL_RANK": it})
            for it in "01"
        ]
        try:
            assert [it.wait(240) for it in ranks] == [0, 0]
        finally:
            for it in ranks:
                it.kill()
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert len(first) == len(second) == 2
    assert first[0]["logprobs"] + second[0]["logprobs"] == alone.batches[0]["logprobs"]
