"""PEFT folders for generated models, written without PEFT, which takes seconds to import."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D


def save(model, folder, seed=0, rank=3, modules=None, dtype=torch.float32, size=0.2, **config):
    """A random adapter, by default on every linear layer and the head. `modules` are endings."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, module in model.named_modules():
        if not isinstance(module, torch.nn.Linear | torch.nn.Embedding | Conv1D):
            continue
        is_table = isinstance(module, torch.nn.Embedding)
        if name.endswith(tuple(modules)) if modules else not is_table:
            is_linear = isinstance(module, torch.nn.Linear)
            outputs, inputs = module.weight.shape if is_linear else module.weight.shape[::-1]
            for half, shape in {"A": (rank, inputs), "B": (outputs, rank)}.items():
                ending = f"lora_embedding_{half}" if is_table else f"lora_{half}.weight"
                values = size * torch.randn(shape, generator=generator)
                tensors[f"base_model.model.{name}.{ending}"] = values.to(dtype)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = sorted({it.split(".lora_")[0].removeprefix("base_model.model.") for it in tensors})
    usual = {"peft_type": "LORA", "r": rank, "lora_alpha": 2, "target_modules": targets}
    usual["init_lora_weights"] = True
    (folder / "adapter_config.json").write_text(json.dumps(usual | config))
    return str(folder)
