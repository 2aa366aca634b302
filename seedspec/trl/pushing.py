"""Keeps a server's policy that of a trainer's model, through a folder."""

import re
import secrets
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from peft import PeftModel
from transformers import PreTrainedModel
from transformers.utils.logging import set_tqdm_hook
from trl import GRPOTrainer

from seedspec.client import Client
from seedspec.errors import SeedspecError
from seedspec.retries import with_retries

_DEFAULT_FOLDER = "_policies"  # in output_dir; `push_to_hub` leaves out names that start so
_SAVED = re.compile(r"policy-\d+-[0-9a-f]{8}")
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes


@dataclass(frozen=True)
class Pushed:
    adapter: str | None  # its name, or None for a base
    fingerprint: str


class Pusher:
    def __init__(self, folder: Path | None, adapter_name: str, patience: float) -> None:
        self._folder, self._adapter_name, self._patience = folder, adapter_name, patience
        self._latest: tuple[object, Pushed] | None = None  # with the state that it was saved in

    def push(self, client: Client, trainer: GRPOTrainer) -> Pushed:
        """Returns the policy that has the trainer's weights, after an update if they changed."""
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        step = trainer.state.global_step
        state = step, _checksums(model)  # loading a checkpoint changes weights within a step
        if self._latest and self._latest[0] == state:
            return self._latest[1]
        self._latest = None  # an update that is interrupted may take effect all the same
        root = (self._folder or Path(trainer.args.output_dir, _DEFAULT_FOLDER)).absolute()
        # A verifier that restarts reads the current folder, so that one is never written over.
        folder = root / f"policy-{step}-{secrets.token_hex(4)}"
        if isinstance(model, PeftModel):
            name, saved = self._adapter_name, _save_adapter(model, folder)
            update = partial(client.load_adapter, name, saved, replace=True)
        else:
            _save_weights(model, folder)
            name, update = None, partial(client.update_weights, folder, weight_version=str(step))
        for file in folder.rglob("*.safetensors"):  # safetensors lets only its writer read one
            file.chmod(folder.stat().st_mode & 0o666)
        pushed = Pushed(name, with_retries(update, self._patience).fingerprint)
        self._latest = state, pushed
        for older in root.iterdir():
            if older != folder and _SAVED.fullmatch(older.name):
                shutil.rmtree(older)
        return pushed


def _save_weights(model: PreTrainedModel, folder: Path) -> None:
    """Saves a checkpoint without a progress bar, which would break up the trainer's."""
    hook = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        model.save_pretrained(folder)
    finally:
        set_tqdm_hook(hook)


def _save_adapter(model: PeftModel, folder: Path) -> Path:
    """Saves the active adapter, and returns the folder that PEFT put it in."""
    name, *others = model.active_adapters
    if others:
        raise SeedspecError(f"a policy has one adapter, and {model.active_adapters} are active")
    model.save_pretrained(str(folder), selected_adapters=[name], save_embedding_layers=False)
    return folder if name == "default" else folder / str(name)


def _checksums(model: torch.nn.Module) -> list[int]:
    """Returns the sum of each parameter's bits, which takes one pass on its own device."""
    as_integers = (it.detach().view(_INTEGERS[it.element_size()]) for it in model.parameters())
    return [int(bits.sum(dtype=bits.dtype)) for bits in as_integers]
