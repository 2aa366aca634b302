"""The rollout function."""

import hashlib
from collections import Counter
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list, gather_object
from trl import GRPOTrainer

from seedspec.admin import Folder
from seedspec.bulk import send_each
from seedspec.client import Client
from seedspec.errors import SeedspecError
from seedspec.llm import LLM
from seedspec.parameters import Parameters
from seedspec.retries import PATIENCE_SECONDS
from seedspec.trl.pushing import Pusher
from seedspec.trl.settings import check_supported, sampling_parameters, tokenize
from seedspec.types import Completion


class Rollout:
    """A `rollout_func` for GRPOTrainer, which samples on a server from the trainer's weights.

    with LLM(model) as llm:
        GRPOTrainer(model, reward, rollout_func=Rollout(llm), train_dataset=dataset).train()
    """

    def __init__(
        self,
        server: LLM | Client | None,
        folder: Folder | None = None,
        *,
        adapter_name: str = "trained",
        patience: float = PATIENCE_SECONDS,
    ) -> None:
        """Of a trainer's processes only the main one uses `server`, so the others may give None.

        The weights go through `folder`, by default `_policies` in the trainer's `output_dir`. A
        PeftModel's adapter is served as `adapter_name`. A server that is unavailable is waited for,
        for `patience` seconds.
        """
        self._server, self._patience = server, patience
        root = None if folder is None else Path(folder).expanduser().absolute()
        self._pusher = Pusher(root, adapter_name, patience)
        self._seeds = _Seeds()

    def __call__(self, prompts: list[Any], trainer: GRPOTrainer) -> dict[str, list[Any]]:
        """Returns one completion for each prompt, since TRL has repeated them already."""
        check_supported(trainer)
        accelerator, prompt_ids = trainer.accelerator, tokenize(trainer, prompts)
        shares: list[list[list[int]]] = gather_object([prompt_ids])  # one for each process
        everyones = [ids for share in shares for ids in share]
        sampled = self._sample(everyones, trainer) if accelerator.is_main_process else []
        (sampled,) = broadcast_object_list([sampled])
        start = sum(map(len, shares[: accelerator.process_index]))
        replies = sampled[start : start + len(prompts)]
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [list(reply.token_ids) for reply in replies],
            "logprobs": [[entry.logprob for entry in reply.logprobs] for reply in replies],
        }

    def _sample(self, prompt_ids: list[list[int]], trainer: GRPOTrainer) -> list[Completion]:
        parameters = sampling_parameters(trainer)
        policy = self._pusher.push(self._client(), trainer)
        seeds = self._seeds.next_batch(trainer, len(prompt_ids))

        def send(index: int) -> Completion:
            own = parameters | Parameters(model=policy.adapter, seed=seeds[index])
            reply = self._client().generate(prompt_ids[index], **own)
            if reply.fingerprint != policy.fingerprint:
                raise SeedspecError(
                    f"a reply came from the policy {reply.fingerprint}, and the trainer's is "
                    f"{policy.fingerprint}: someone else has updated or replaced the server"
                )
            return reply

        return [*send_each(send, len(prompt_ids), patience=self._patience)]

    def _client(self) -> Client:
        if self._server is None:
            raise SeedspecError("the trainer's main process must give its Rollout a server")
        return self._server.client if isinstance(self._server, LLM) else self._server


class _Seeds:
    """Gives each completion a seed from the trainer's, the step, and its place in the step.

    Nothing is carried from one step to the next, so a run that resumes gets the same. Evaluation
    counts its batches apart, so it changes no seed of the training's.
    """

    def __init__(self) -> None:
        self._state: Any = None  # each call of `train` makes a new one
        self._step = 0
        self._taken = Counter[str]()  # in this step, by mode

    def next_batch(self, trainer: GRPOTrainer, count: int) -> list[int]:
        if trainer.state is not self._state or trainer.state.global_step != self._step:
            self._state, self._step = trainer.state, trainer.state.global_step
            self._taken.clear()
        mode = "train" if trainer.model.training else "eval"
        places = range(self._taken[mode], self._taken[mode] + count)
        self._taken[mode] += count
        keys = (f"{trainer.args.seed} {mode} {self._step} {place}" for place in places)
        return [int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]) >> 1 for key in keys]
