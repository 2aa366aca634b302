"""Rewrites a command line in `serve`'s own flags before it is parsed."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

import typer
from typer.core import TyperCommand, TyperOption

from seedspec.errors import StartupError, one_line
from seedspec_cli.options.updates import is_json, parse_lora_modules
from seedspec_cli.vllm.flags import ACCEPTED, Capacity, Choice, Lacking, Renamed, Switch, meaning_of

_MODEL = "MODEL"
_TAKING_SEVERAL = ("--api-key", "--served-model-name")  # values, in vLLM
_LEAST_LIKENESS = 0.85  # of a misspelt flag to a real one; many share a prefix such as --enable-


class _Setting(NamedTuple):
    flag: str  # ours
    value: str | bool
    spelling: str  # as it was given


class ServeCommand(TyperCommand):
    """Takes MODEL, vLLM's flags, and underscores for dashes. None of them reads a variable."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [it for it in self.get_params(ctx) if isinstance(it, TyperOption)]
        by_flag = {flag: option for option in options for flag in option.opts}
        settings = _read(args, by_flag)
        _check_agreement(settings)
        words = [
            it.flag if it.value is True else f"{it.flag}={it.value}"
            for it in settings
            if it.value is not False
        ]
        rest = super().parse_args(ctx, words)
        # No flag of ours turns a switch off, and its variable may have turned it on.
        ctx.params.update({by_flag[it.flag].name: False for it in settings if it.value is False})
        base = ctx.params["served_model_name"] or ctx.params["model"]
        parse_lora_modules(ctx.params["lora_modules"], base)
        return rest


def _read(args: Sequence[str], own: Mapping[str, TyperOption]) -> list[_Setting]:
    words, settings = deque(args), list[_Setting]()
    while words:
        word = words.popleft()
        if word == "--":
            return settings + [_Setting("--model", it, _MODEL) for it in words]
        if word.startswith("-"):
            name, has_value, value = word.partition("=")
            name = name.replace("_", "-")
            settings += _read_flag(name, value if has_value else None, words, own)
            if name in _TAKING_SEVERAL and not has_value:
                settings += _read_more_values(name, settings, words)
            elif name == "--lora-modules" and not has_value:  # its values show that they are its
                while words and not words[0].startswith("-") and _is_an_adapter(words[0]):
                    settings.append(_Setting(name, words.popleft(), name))
        else:
            settings.append(_Setting("--model", word, _MODEL))
    return settings


def _read_flag(
    name: str, attached: str | None, words: deque[str], own: Mapping[str, TyperOption]
) -> list[_Setting]:
    """Returns what a flag sets, and takes its value from the words if it is not attached."""

    def value() -> str:
        if attached is None and not words:
            raise typer.BadParameter("it needs one", param_hint=name)
        return words.popleft() if attached is None else attached

    meaning = meaning_of(name)
    if name in own:
        meaning = Switch({name: True}) if own[name].is_flag else Renamed(name)
    match meaning:
        case Renamed(ours, read):
            try:
                return [_Setting(ours, str(read(value())), name)]
            except typer.BadParameter as error:
                raise typer.BadParameter(error.message, param_hint=name) from None
        case Switch(sets):
            if attached is not None:
                raise typer.BadParameter("it takes none", param_hint=name)
        case Choice(values, advice):
            if (chosen := value()) not in values:
                met = " or ".join(values)
                raise StartupError(f"{name} must be {met}, not {one_line(chosen, 40)}: {advice}")
            sets = values[chosen]
        case Capacity(most):
            if not re.fullmatch(r"[0-9]{1,9}", count := value()) or int(count) > most:
                raise StartupError(
                    f"{name} must be at most {most}, not {one_line(count, 40)}: seedspec always "
                    "allows that, so leave it out"
                )
            sets = {}
        case Lacking(advice):
            raise StartupError(f"vLLM's {one_line(name, 60)} is not supported: {advice}")
        case _:
            advice = "if it is vLLM's, leave it out; `seedspec serve --help` lists ours"
            if alike := get_close_matches(name, [*own, *ACCEPTED], n=1, cutoff=_LEAST_LIKENESS):
                advice = f"did you mean {alike[0]}?"
            raise StartupError(f"there is no flag {one_line(name, 60)}: {advice}")
    return [_Setting(flag, is_on, name) for flag, is_on in sets.items()]


def _read_more_values(name: str, settings: Sequence[_Setting], words: deque[str]) -> list[_Setting]:
    """Takes a flag's values after its first."""
    more = []
    while words and not words[0].startswith("-"):
        more.append(_Setting(name, words.popleft(), name))
    has_model = any(it.flag == "--model" for it in settings) or any(
        word.partition("=")[0] == "--model" for word in words
    )
    if more and not has_model:  # or the model's name might become a key
        raise StartupError(f"put MODEL before {name}, which takes every word that follows it")
    if more and name == "--served-model-name":
        raise StartupError("--served-model-name takes one name: the model has no aliases")
    return more


def _is_an_adapter(word: str) -> bool:
    return "=" in word or is_json(word)


def _check_agreement(settings: Sequence[_Setting]) -> None:
    """Refuses two spellings that give a flag different values. A repeated one's last counts."""
    firsts: dict[str, _Setting] = {}
    last = {(it.flag, it.spelling): it for it in settings}
    for it in [*(it for it in settings if it.spelling == _MODEL), *last.values()]:
        first = firsts.setdefault(it.flag, it)
        if first.value != it.value:
            raise StartupError(f"{_shown(first)} contradicts {_shown(it)}")


def _shown(setting: _Setting) -> str:
    value = "" if isinstance(setting.value, bool) else f" {one_line(repr(setting.value), 100)}"
    return setting.spelling + value
