"""The flags that decide how the gateway reads requests and replies."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from gateway.config import ReplySettings
from seedspec.parameters import LogprobsMode, SeedScope
from seedspec_cli.options import flags_under
from seedspec_cli.text_files import read_text_file

flag = flags_under("Requests and replies")

_TEMPLATES = {path.stem: path for path in Path(__file__).parents[1].glob("templates/*.jinja")}

# Those of vLLM's reasoning parsers whose markers `auto` finds: see gateway/thinking/styles.py.
_VLLM_PARSERS = (
    *("cohere_command3", "cohere_command4", "deepseek_r1", "deepseek_v3", "deepseek_v4", "gemma4"),
    *("glm45", "glm47", "holo2", "kimi_k2", "minimax_m2", "mistral", "nemotron_v3", "olmo3"),
    *("openai_gptoss", "qwen3", "seed_oss", "step3", "step3p5"),
)


def _choice(name: str, text: str, values: Mapping[str, Sequence[str]], hint: str = "") -> Any:
    """Returns a flag that takes one of the values, each of which has vLLM's names for it."""

    def check(given: str) -> str:
        for value, synonyms in values.items():
            if given == value or given in synonyms:
                return value
        raise typer.BadParameter(f"{given!r} is not {' or '.join(values)}{hint}")

    return flag(name, text, metavar="|".join(values), callback=check)


ServedModelName = Annotated[
    str | None, flag("served-model-name", "The model's public name.", show_default="--model")
]
ChatTemplate = Annotated[
    str | None,
    flag(
        "chat-template",
        "In place of the model's template: a Jinja file, or smollm2-tools.",
        metavar="FILE|NAME",
    ),
]
ReasoningParser = Annotated[
    str,
    _choice(
        "reasoning-parser",
        "auto returns a model's thinking apart, as reasoning_content.",
        {"auto": _VLLM_PARSERS, "none": [""]},
        "; auto finds the markers in the chat template",
    ),
]
GenerationConfig = Annotated[
    str,
    _choice(
        "generation-config",
        "model takes the sampling defaults in its generation_config.json.",
        {"model": ["auto"], "none": ["vllm"]},
        "; only the model's own file can be used",
    ),
]
DefaultLogprobsMode = Annotated[
    str,
    _choice(
        "logprobs-mode",
        "The default for logprobs_mode.",
        {"raw": ["raw_logprobs"], "sampled": ["processed_logprobs"]},
        "; seedspec returns logprobs, and never logits",
    ),
]
DefaultSeedScope = Annotated[
    str,
    _choice(
        "seed-scope",
        "The default for seed_scope. prompt gives each prompt its own noise.",
        {"request": [], "prompt": []},
    ),
]
ToolCallParser = Annotated[str | None, typer.Option("--tool-call-parser", hidden=True)]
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


def read_chat_template(given: str | Path | None) -> str | None:
    """Returns a file's text. Where there is no such file, it may be the name of a template that
    comes with seedspec or, as in vLLM, the template itself.
    """
    if given is None:
        return None
    given = str(given)
    if not os.path.exists(given):  # noqa: PTH110 - Path's raises for a name that is too long
        if "{{" in given or "{%" in given:
            return given
        given = _TEMPLATES.get(given, given)
    return read_text_file(Path(given), "--chat-template")
