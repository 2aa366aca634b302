"""A small GRPO run. As a script, it is one of a trainer's several processes."""

import json
import sys
from pathlib import Path

from datasets import Dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from seedspec import Client
from seedspec.trl import Rollout


def low_ids(completion_ids, **_):
    return [-sum(ids) / len(ids) for ids in completion_ids]


def make_trainer(model, rollout, output, peft_config=None, **settings):
    """`trainer.batches` has what the rollout function has returned, with its mode."""
    usual = {
        "use_cpu": True,
        "bf16": False,
        "model_init_kwargs": {"dtype": "float32"},
        "max_steps": 4,
        "learning_rate": 1e-2,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 2,
        "num_generations": 2,
        "max_completion_length": 6,
        "pad_to_multiple_of": None,
        "activation_checkpointing": False,
        "save_strategy": "no",
        "disable_tqdm": True,
    }

    def recorded(prompts, trainer):
        batch = trainer.rollout(prompts, trainer)
        trainer.batches.append(batch | {"is_training": trainer.model.training})
        return batch

    # One prompt for all, so that only their noise can tell the completions apart.
    dataset = Dataset.from_list([{"prompt": [{"role": "user", "content": "Hello"}]}] * 64)
    trainer = GRPOTrainer(
        model,
        low_ids,
        GRPOConfig(str(output), **usual | settings),
        train_dataset=dataset,
        eval_dataset=dataset.take(2),
        processing_class=AutoTokenizer.from_pretrained(model),
        peft_config=peft_config,
        rollout_func=recorded,
    )
    trainer.rollout, trainer.batches = rollout, []
    return trainer


if __name__ == "__main__":
    model, address, output = sys.argv[1:]
    with Client(address) as client:
        trainer = make_trainer(
            model, Rollout(client), output, max_steps=2, per_device_train_batch_size=2
        )
        trainer.train()
    rank = trainer.accelerator.process_index
    Path(output, f"{rank}.json").write_text(json.dumps(trainer.batches))
