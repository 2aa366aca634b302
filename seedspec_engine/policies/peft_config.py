"""What a PEFT folder's adapter_config.json says: which modules it adapts, and how strongly.

It reads the file as PEFT 0.22 does.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from seedspec.errors import StartupError, one_line
from seedspec.model.files import ADAPTER_CONFIG, ModelFiles
from seedspec.parameters import to_float32
from seedspec.workers.policies import MAX_LORA_RANK
from seedspec_engine.policies.peft_patterns import Match, PatternError, first_matches

# The options that are implemented: each one's default, and then the JSON types that it may have.
_APPLIED: dict[str, tuple[object, *tuple[type, ...]]] = {
    "r": (8, int),
    "lora_alpha": (8, int, float),
    "use_rslora": (False, bool),
    "rank_pattern": (None, dict),
    "alpha_pattern": (None, dict),
    "target_modules": (None, str, list),
    "exclude_modules": (None, str, list),
    "layers_to_transform": (None, int, list),
    "layers_pattern": (None, str, list),
    "ensure_weight_tying": (False, bool),
}
# Those that are implemented in part. The other ways to initialise an adapter alter its base.
_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("lora",),
    "bias": ("none",),
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
# Those that change no result of a saved adapter: PEFT's, of any release, and other tools' notes.
_HARMLESS = re.compile(
    r"task_type|auto_mapping|revision|inference_mode|lora_dropout|fan_in_fan_out|merge_weights"
    r"|megatron_core|qalora_group_size|(runtime|loftq|eva|corda|astra|lora_ga)_config"
    r"|base_model.*|model_type|description|notes?|comments?|.*_version|unsloth_.*|_.*"
)
_DEFAULT_TARGETS = ["q_proj", "v_proj", "c_attn"]  # no family has both the last and the others
_TABLES = ("embed_tokens", "lm_head")  # PEFT ties an adapter that targets one of these
_LAYER = re.compile(r".*?\.[^.]*\.(?P<layer>\d+)\.")


class Strength(NamedTuple):
    rank: int
    scale: float


class LoraConfig:
    """Its methods take modules' names as the adapter spells them, and raise StartupError."""

    def __init__(self, files: ModelFiles) -> None:
        """Refuses an option that is on and not implemented, whether it is known or not."""
        self._files, given = files, files.read_json(ADAPTER_CONFIG)
        for name in sorted(given, key=lambda name: name != "peft_type"):
            self._require_implemented(name, given[name])
        self._options = {name: given.get(name, default) for name, (default, *_) in _APPLIED.items()}
        if self._options["target_modules"] is None:
            self._options["target_modules"] = _DEFAULT_TARGETS
        # PEFT saves a term for each module that it targets, and always writes this key. Others,
        # such as prime-rl, list only the endings of the modules that they adapted.
        self.has_exact_targets = "init_lora_weights" in given

    def targeted(self, modules: Sequence[str], linear: Sequence[str]) -> set[str]:
        """Returns the modules that it adapts. `linear` are those that "all-linear" stands for."""
        targets = self._options["target_modules"]
        if isinstance(targets, str) and targets.lower() == "all-linear":
            chosen = set(linear)
        else:
            chosen = self._named_by("target_modules", modules)
        layers = self._list("layers_to_transform", int)
        if layers and isinstance(targets, list):
            layer_of, kept, whole = self._layers_of(modules), set(layers), set(targets)
            chosen = {it for it in chosen if it in whole or layer_of.get(it) in kept}
        return chosen - self._named_by("exclude_modules", modules)

    def ties_tables(self) -> bool:
        """Returns whether, on a tied model, the head's term is the embedding's, transposed."""
        if not self._options["ensure_weight_tying"]:
            return False
        if isinstance(self._options["target_modules"], str):
            return bool(self._named_by("target_modules", _TABLES))
        return any(it.rpartition(".")[2] in _TABLES for it in self._list("target_modules", str))

    def strengths(self, modules: Sequence[str]) -> dict[str, Strength]:
        ranks, alphas = (self._overrides(it, modules) for it in ("rank_pattern", "alpha_pattern"))
        rank, alpha = self._options["r"], self._options["lora_alpha"]
        return {it: self._strength(ranks.get(it, rank), alphas.get(it, alpha)) for it in modules}

    def _require_implemented(self, name: str, value: Any) -> None:
        if name in _APPLIED:
            default, *types = _APPLIED[name]
            if type(value) not in types and (default or value is not None):
                raise self._malformed(f"{name} cannot be {value!r}")
            return
        if name in _VALUES:
            is_met = (value.lower() if isinstance(value, str) else value) in _VALUES[name]
        else:
            # An empty object turns a variant on, with its defaults.
            is_on = bool(value) or (value == {} and name.endswith(("_config", "_bdlora")))
            is_met = not is_on or bool(_HARMLESS.fullmatch(name))
        if not is_met:
            may_be_a_note = isinstance(value, str) and name not in _VALUES
            raise StartupError(
                f"{self._files.title} has {one_line(name, 60)} set to {one_line(repr(value), 60)}, "
                f"which seedspec does not implement{'; if it is a note, remove it' * may_be_a_note}"
            )

    def _strength(self, rank: Any, alpha: Any) -> Strength:
        if type(rank) is not int or not 0 < rank <= MAX_LORA_RANK:
            raise self._malformed(f"a rank must be from 1 to {MAX_LORA_RANK}, not {rank!r}")
        if type(alpha) not in (int, float) or not abs(alpha) < 1e30:
            raise self._malformed(f"an alpha must be a finite number, not {alpha!r}")
        divisor = math.sqrt(rank) if self._options["use_rslora"] else rank
        return Strength(rank, to_float32(alpha / divisor))

    def _named_by(self, option: str, modules: Sequence[str]) -> set[str]:
        """Returns the modules that an option names. It is one regex, or a list of endings."""
        if isinstance(pattern := self._options[option], str):
            return set(self._matches(option, [pattern], modules, whole=True))
        listed = set(self._list(option, str))
        return {it for it in modules if not listed.isdisjoint(_endings(it))}

    def _layers_of(self, modules: Sequence[str]) -> dict[str, int]:
        if not any(patterns := self._list("layers_pattern", str)):
            return {it: int(match["layer"]) for it in modules if (match := _LAYER.match(it))}
        patterns = [rf"(?:^|.*?\.){it}\.(?P<layer>\d+)\." for it in patterns]
        matches = self._matches("layers_pattern", patterns, modules).items()
        return {it: int(layer) for it, match in matches if (layer := match.groups["layer"])}

    def _overrides(self, option: str, modules: Sequence[str]) -> dict[str, Any]:
        """Returns, by module, the value of the first key that matches an ending of its name.

        Keys are regexes. Most just spell an ending, as all of EVA's do, and those are looked up.
        """
        values: Mapping[str, Any] = self._options[option] or {}
        places = {key: place for place, key in enumerate(values)}
        keys = {it: [end for end in _endings(it) if end in values] for it in modules}
        spelt = {key for own in keys.values() for key in own}
        others = [key for key in values if key not in spelt]
        patterns = [rf"(.*\.)?({key})$" for key in others]
        for module, match in self._matches(option, patterns, modules).items():
            keys[module].append(others[match.pattern])
        return {it: values[min(own, key=places.__getitem__)] for it, own in keys.items() if own}

    def _matches(
        self, option: str, patterns: Sequence[str], modules: Sequence[str], whole: bool = False
    ) -> dict[str, Match]:
        try:
            return first_matches(patterns, modules, whole)
        except PatternError as error:
            raise self._malformed(f"a pattern in {option} {error}") from error

    def _list(self, option: str, kind: type) -> list[Any]:
        """Returns an option that may be a list, one item, or null."""
        value = self._options[option]
        items = value if isinstance(value, list) else [value] * (value is not None)
        if wrong := [it for it in items if type(it) is not kind]:
            raise self._malformed(f"{option} cannot hold {wrong[0]!r}")
        return items

    def _malformed(self, cause: str) -> StartupError:
        return self._files.unreadable(ADAPTER_CONFIG, cause)


def _endings(module: str) -> list[str]:
    """Returns a name, and what follows each of its dots."""
    parts = module.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]
