"""What the server's flags make of the parameters that a request leaves out."""

import json
from collections.abc import Mapping
from typing import Any, cast

from gateway.config import ReplySettings
from seedspec.errors import InvalidRequestError, StartupError, one_line
from seedspec.parameters import PARAMETERS, Parameters

# The parts of the fingerprint that flags add. A receipt records what they came to.
FLAG_PARTS = ("reasoning_parser", "sampling_defaults", "logprobs_mode", "seed_scope")

# The keys of generation_config.json that vLLM reads, and their parameters.
_GENERATION_KEYS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")},
    "max_new_tokens": "max_tokens",
}


class Defaults:
    def __init__(self, settings: ReplySettings, generation_config: Mapping[str, Any]) -> None:
        """Raises StartupError if it is to use a checkpoint's defaults, and one is invalid."""
        self.parses_reasoning = settings.parses_reasoning
        self.clamps_max_tokens = settings.clamps_max_tokens
        self.sampling = _sampling(generation_config) if settings.uses_generation_config else {}
        flags = {"logprobs_mode": settings.logprobs_mode, "seed_scope": settings.seed_scope}
        changed = {name: it for name, it in flags.items() if it != PARAMETERS[name].default}
        self._values: dict[str, Any] = self.sampling | changed
        self.max_tokens: int | None = self._values.pop("max_tokens", None)  # a ceiling
        self.fingerprint_parts: dict[str, str] = dict(changed)
        if settings.parses_reasoning:
            self.fingerprint_parts["reasoning_parser"] = "auto"
        if self.sampling:
            self.fingerprint_parts["sampling_defaults"] = json.dumps(self.sampling)

    def fill(self, parameters: Parameters) -> Parameters:
        missing = {name: it for name, it in self._values.items() if parameters.get(name) is None}
        return cast(Parameters, {**parameters, **missing})


def _sampling(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {}
    for key, name in _GENERATION_KEYS.items():
        if (value := generation_config.get(key)) is None:
            continue
        parameter = PARAMETERS[name]
        try:
            if type(value) not in (int, parameter.type):
                kind = "a number" if parameter.type is float else "an integer"
                raise InvalidRequestError(name, f"must be {kind}, not {one_line(repr(value), 40)}")
            parameter.value_in({name: value})
        except InvalidRequestError as error:
            raise StartupError(
                f"--generation-config model: {key} in generation_config.json {error.problem}"
            ) from None
        defaults[name] = value
    return defaults
