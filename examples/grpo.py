"""Teaches SmolLM2-135M-Instruct to count on by one, with TRL's GRPO and seedspec, on the CPU.

pip install '.[trl]'
python examples/grpo.py [--lora]
"""

import random
import re
from pathlib import Path

import torch
import typer
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from seedspec import LLM
from seedspec.trl import Rollout

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 20


def problems(seed: int) -> Dataset:
    numbers = random.Random(seed).sample(range(100, 999), 400)
    return Dataset.from_list(
        [{"prompt": f"The next number after {it} is", "answer": str(it + 1)} for it in numbers]
    )


def is_right(completions: list[str], answer: list[str], **_: object) -> list[float]:
    """Gives 1 to a reply that has the right number and no other, and 0 to the rest."""
    numbers = [re.findall(r"\d+", completion) for completion in completions]
    return [float(found == [right]) for found, right in zip(numbers, answer, strict=True)]


def make_trainer(llm: LLM, output: Path, lora: bool, seed: int) -> GRPOTrainer:
    torch.set_float32_matmul_precision("medium")  # it halves the time of a step on some CPUs
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    config = GRPOConfig(
        output_dir=str(output),
        seed=seed,
        full_determinism=True,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        max_steps=STEPS,
        learning_rate=1e-4 if lora else 5e-6,
        per_device_train_batch_size=16,  # 4 problems a step,
        num_generations=4,  # with 4 replies to each
        max_completion_length=5,
        pad_to_multiple_of=None,
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
    )
    return GRPOTrainer(
        MODEL,
        reward_funcs=is_right,
        rollout_func=Rollout(llm),
        args=config,
        train_dataset=problems(seed),
        peft_config=adapter if lora else None,
    )


def main(output: Path = Path("build/grpo"), lora: bool = False, seed: int = 0) -> None:
    """Train all the weights, or with --lora an adapter, and save them in --output."""
    with LLM(MODEL, kv_cache_tokens=8192) as llm:
        trainer = make_trainer(llm, output, lora, seed)
        trainer.train()
        trainer.save_model()


if __name__ == "__main__":
    typer.run(main)
