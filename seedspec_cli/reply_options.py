"""The flags that decide how the gateway reads requests and replies."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from gateway.config import ReplySettings
from seedspec.parameters import LogprobsMode, SeedScope
from seedspec_cli.options import flag
from seedspec_cli.text_files import read_text_file

_TEMPLATES = {path.stem: path for path in Path(__file__).with_name("templates").glob("*.jinja")}


def _choice(name: str, text: str, *values: str, synonyms: Mapping[str, str] | None = None) -> Any:
    """Returns a flag that takes one of the values, or a synonym, which it replaces."""

    def check(given: str) -> str:
        if (value := (synonyms or {}).get(given, given)) not in values:
            raise typer.BadParameter(f"{given!r} is not {' or '.join(values)}")
        return value

    return flag(name, text, metavar="|".join(values), callback=check)


ChatTemplate = Annotated[
    Path | None,
    flag("chat-template", "In place of the model's template: a Jinja file, or smollm2-tools."),
]
ReasoningParser = Annotated[
    str, _choice("reasoning-parser", "auto gives thinking as reasoning_content.", "auto", "none")
]
GenerationConfig = Annotated[
    str,
    _choice("generation-config", "model takes its sampling defaults.", "model", "none"),
]
DefaultLogprobsMode = Annotated[
    str, _choice("logprobs-mode", "The default for logprobs_mode.", "raw", "sampled")
]
DefaultSeedScope = Annotated[
    str, _choice("seed-scope", "The default for seed_scope.", "request", "prompt")
]
ClampMaxTokens = Annotated[
    bool, flag("clamp-max-tokens", "A max_tokens that does not fit means as many as fit.")
]


def reply_settings(
    reasoning_parser: str,
    generation_config: str,
    logprobs_mode: str,
    seed_scope: str,
    clamp_max_tokens: bool,
) -> ReplySettings:
    return ReplySettings(
        parses_reasoning=reasoning_parser != "none",
        uses_generation_config=generation_config == "model",
        logprobs_mode=cast(LogprobsMode, logprobs_mode),
        seed_scope=cast(SeedScope, seed_scope),
        clamps_max_tokens=clamp_max_tokens,
    )


def read_chat_template(path: Path | None) -> str | None:
    """Returns the text of a file or, if there is no such file, of the template with that name."""
    if path is None:
        return None
    if str(path) in _TEMPLATES and not path.is_file():
        path = _TEMPLATES[str(path)]
    return read_text_file(path, "--chat-template")
