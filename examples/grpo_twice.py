"""Shows that grpo.py repeats bit for bit, whatever else happens to its server.

It trains twice, each time in a new process: undisturbed, and then beside other requests, with the
verifier killed midway. It exits with 1 unless all its checks hold.

python -m examples.grpo_twice [--lora]
"""

import hashlib
import itertools
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import torch
import typer
from matplotlib.figure import Figure
from transformers import ProgressCallback
from trl import GRPOTrainer

from examples.grpo import MODEL, STEPS, make_trainer
from seedspec import LLM

LEAST_GAIN, MOST_GAP = 0.2, 0.02
KILLED_STEP = STEPS // 2  # counted from 0


@dataclass
class Run:
    digest: str  # of the final weights' file
    rewards: list[float]  # each step's mean
    gaps: list[float]  # each token's, between the server's logprob and the trainer's
    seconds: float
    other_replies: int
    verifiers: int  # how many processes the rollouts ended on


class Disturbance:
    """Keeps the server busy with other requests, and kills its verifier when told to."""

    def __init__(self, llm: LLM) -> None:
        self.replies = 0
        self._llm, self._is_over = llm, threading.Event()
        self._threads = ThreadPoolExecutor()
        self._jobs = [self._threads.submit(self._load)]

    def kill_after_next_update(self) -> None:
        """The rollouts of the updated policy are then under way."""
        policies = self._llm.client.models()

        def kill() -> None:
            while self._llm.client.models() == policies and not self._is_over.wait(0.02):
                pass
            time.sleep(0.1)
            os.kill(self._llm.pids["verify"], signal.SIGKILL)

        self._jobs.append(self._threads.submit(kill))

    def _load(self) -> None:
        for number in itertools.count():
            stories = [f"Story {number}.{part}: once upon a time" for part in range(3)]
            self.replies += len(self._llm.generate(stories, max_tokens=8, progress=False))
            if self._is_over.wait(1.0):
                return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        for job in self._jobs:
            job.result()


@torch.no_grad()
def logprob_gaps(model: Any, batch: dict[str, list[Any]]) -> list[float]:
    """Compares a batch's logprobs with those of a forward pass in fp32, at a temperature of 1."""
    pairs = list(zip(batch["prompt_ids"], batch["completion_ids"], strict=True))
    rows = [torch.tensor(prompt + completion) for prompt, completion in pairs]
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    logits = model(torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)).logits
    torch.set_float32_matmul_precision(precision)
    gaps = []
    for (prompt, completion), row, served in zip(pairs, logits, batch["logprobs"], strict=True):
        places = row[len(prompt) - 1 :][: len(completion)].log_softmax(-1)
        own = places[range(len(completion)), completion]
        gaps += (own - torch.tensor(served)).abs().tolist()
    return gaps


def train(lora: bool, seed: int, is_disturbed: bool) -> Run:
    started, gaps, verifiers = time.monotonic(), list[float](), set[int]()
    with ExitStack() as stack:
        output = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        llm = stack.enter_context(LLM(MODEL, kv_cache_tokens=8192))
        trainer = make_trainer(llm, output, lora, seed)
        disturbance = stack.enter_context(Disturbance(llm)) if is_disturbed else None
        rollout = trainer.rollout_func

        def watched(prompts: list[Any], trainer: GRPOTrainer) -> dict[str, list[Any]]:
            if disturbance and trainer.state.global_step == KILLED_STEP:
                disturbance.kill_after_next_update()
            batch: dict[str, list[Any]] = rollout(prompts, trainer)
            verifiers.add(llm.pids.get("verify", 0))
            if not disturbance:  # if the runs agree, their gaps do
                gaps.extend(logprob_gaps(trainer.model, batch))
            return batch

        trainer.rollout_func = watched
        trainer.remove_callback(ProgressCallback)
        trainer.add_callback(_RewardBar)
        trainer.train()
        trainer.save_model()
        (weights,) = output.glob("*.safetensors")
        return Run(
            digest=hashlib.sha256(weights.read_bytes()).hexdigest(),
            rewards=[it["reward"] for it in trainer.state.log_history if "reward" in it],
            gaps=gaps,
            seconds=time.monotonic() - started,
            other_replies=disturbance.replies if disturbance else 0,
            verifiers=len(verifiers - {0}),
        )


class _RewardBar(ProgressCallback):
    """Shows the reward in the progress bar, and prints no other metric."""

    def on_log(self, *_: object, **given: Any) -> None:
        if self.training_bar and (reward := given["logs"].get("reward")) is not None:
            self.training_bar.set_postfix(reward=reward)


def draw(calm: Run, disturbed: Run, path: Path) -> None:
    figure = Figure(figsize=(6.4, 3), layout="constrained")
    axes, steps = figure.subplots(), range(1, STEPS + 1)
    axes.plot(steps, calm.rewards, label="undisturbed")
    axes.plot(steps, disturbed.rewards, "o", markersize=4, label="beside other load")
    axes.axvline(KILLED_STEP + 1, color="grey", linestyle=":", label="verifier killed")
    axes.set(xlabel="step", ylabel="mean reward", xticks=[1, *steps[4::5]], ylim=(-0.04, 1.04))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main(plot: Path = Path("build/training.png"), lora: bool = False, seed: int = 0) -> None:
    """Train twice, compare the runs, and draw their rewards in --plot."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # the trainer shares its cores
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch then has far fewer page faults
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawning, max_tasks_per_child=1) as processes:
        calm, disturbed = (processes.submit(train, lora, seed, it).result() for it in (False, True))
    draw(calm, disturbed, plot)
    first, last, gap = fmean(calm.rewards[:5]), fmean(calm.rewards[-5:]), fmean(calm.gaps)
    checks = {
        f"the second run shared {disturbed.verifiers} verifiers in turn with "
        f"{disturbed.other_replies} other replies": (
            disturbed.verifiers > 1 and disturbed.other_replies > 0
        ),
        f"the same weights: SHA-256 {calm.digest[:16]} and {disturbed.digest[:16]}": (
            calm.digest == disturbed.digest
        ),
        f"mean reward {first:.3f} in the first five steps and {last:.3f} in the last five, "
        f"for a gain of at least {LEAST_GAIN}": last - first >= LEAST_GAIN,
        f"mean logprob gap {gap:.2g} (largest {max(calm.gaps):.2g}) over {len(calm.gaps)} tokens, "
        f"for under {MOST_GAP}": gap < MOST_GAP,
    }
    print(f"The runs took {calm.seconds:.0f} s and {disturbed.seconds:.0f} s. See {plot}.")
    for claim, holds in checks.items():
        print("ok    " if holds else "FAILED", claim)
    raise typer.Exit(0 if all(checks.values()) else 1)


if __name__ == "__main__":
    typer.run(main)
