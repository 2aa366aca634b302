"""What a PEFT folder's adapter_config.json says of its arithmetic."""

import math
import re
from typing import Any

from seedspec.errors import StartupError, one_line
from seedspec.model.files import ADAPTER_CONFIG, ModelFiles
from seedspec.parameters import to_float32
from seedspec.workers.policies import MAX_LORA_RANK

# Options that change no result of a saved adapter, or that its tensors' names already show.
_HARMLESS = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "eva_config"),
}
_APPLIED = {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"}
# The values that are implemented. The other ways to initialise an adapter alter its base.
_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


class LoraConfig:
    def __init__(self, files: ModelFiles) -> None:
        """Raises StartupError for an option that is on and not implemented, known or not."""
        self._files, self._options = files, files.read_json(ADAPTER_CONFIG)
        for name, value in self._options.items():
            is_met = value in _VALUES[name] if name in _VALUES else not value
            if not (is_met or name in _HARMLESS | _APPLIED):
                raise StartupError(
                    f"{files.title} has {one_line(name, 60)} set to {one_line(repr(value), 60)}, "
                    "which seedspec does not implement"
                )

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = self._for_module(module, "r", "rank_pattern")
        alpha = self._for_module(module, "lora_alpha", "alpha_pattern")
        if type(rank) is not int or not 0 < rank <= MAX_LORA_RANK:
            raise self._malformed(f"r must be from 1 to {MAX_LORA_RANK}, not {rank!r}")
        if type(alpha) not in (int, float) or not abs(alpha) < 1e30:
            raise self._malformed(f"lora_alpha must be a finite number, not {alpha!r}")
        divisor = math.sqrt(rank) if self._options.get("use_rslora") else rank
        return rank, to_float32(alpha / divisor)

    def _for_module(self, module: str, option: str, overrides: str) -> Any:
        """Returns the value of the first pattern that matches an end of the module's name."""
        patterns = self._options.get(overrides) or {}
        if not isinstance(patterns, dict):
            raise self._malformed(f"{overrides} is not an object")
        for pattern, value in patterns.items():
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return value
            except re.error as error:
                raise self._malformed(f"{overrides} has a malformed pattern: {error}") from error
        return self._options.get(option)

    def _malformed(self, cause: str) -> StartupError:
        return self._files.unreadable(ADAPTER_CONFIG, cause)
