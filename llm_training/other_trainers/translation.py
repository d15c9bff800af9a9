"""Turns a command line with another trainer's keys into one with ours, and says what it did."""

import logging
import re
import shlex
import textwrap
import typing
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from llm_training.other_trainers import keys
from llm_training.other_trainers.entries import Layer, Value, is_off, is_true, read_layers
from llm_training.other_trainers.keys import SWITCH_OF_PREFIX
from llm_training.other_trainers.rules import OPTION_OF_RULE, RULES, Context
from training.command_line import default_of, fields_of, in_words, unknown_option, without_none
from trainyard.errors import UserError

logger = logging.getLogger(__name__)
_SCRIPT_OF_OPTION = {"stage": "train_llm", "method": "train_preference", "vf_coef": "train_ppo"}
_ALSO_OURS = {"stage", "model_name", "model_author", "neftune_noise_alpha"}
"""Some of our scripts have these. In the others they are a mistake, and no sign of another trainer."""
_ONLY_THEIRS = {"do_train", "do_eval", "plot_loss", "overwrite_cache", "run_name", "logging_dir", "tf32"}


def translate(options_class: Any, arguments: Sequence[str]) -> Sequence[str]:
    """Arguments without any key of another trainer come back as they are."""
    layers = read_layers(arguments)
    given = {key: value for layer in layers or () for key, value in layer.items()}
    ours = fields_of(options_class)
    if not layers or not any(_is_foreign(key) for key in given if key not in ours):
        return arguments

    script = next((script for option, script in _SCRIPT_OF_OPTION.items() if option in ours), "train_grpo")
    translation = _Translation(options_class, Context(_dialect_of(given), script, given))
    for layer in layers:
        translation.add(layer)
    translation.finish()
    if translation.problems:
        listed = "".join(f"\n  {key}: {reason}" for key, reason in translation.problems.items())
        raise UserError(f"these options of {translation.context.dialect} cannot be honoured:{listed}")
    logger.info("%s", translation.describe())
    return [flag for name, value in translation.options.items() for flag in _as_flags(name, value)]


def _is_foreign(key: str) -> bool:
    tables = (keys.RENAMED, keys.USUAL_VALUES, keys.DONE_OTHERWISE, keys.REASONS, RULES.keys() - _ALSO_OURS)
    return any(key in table for table in tables) or key in _ONLY_THEIRS


def _dialect_of(given: Layer) -> str:
    if given.keys() & keys.OF_LLAMA_FACTORY or {"model_name_or_path", "dataset"} <= given.keys():
        return keys.LLAMA_FACTORY
    return keys.SWIFT if given.keys() & keys.OF_SWIFT and "model_name_or_path" not in given else keys.TRAINER


@dataclass
class _Translation:
    options_class: Any
    context: Context
    options: Layer = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    """The key that each of our options came from."""
    problems: dict[str, str] = field(default_factory=dict)
    passed_over: dict[str, str] = field(default_factory=dict)
    without_effect: list[str] = field(default_factory=list)
    their_defaults: list[str] = field(default_factory=list)

    @cached_property
    def _hints(self) -> dict[str, Any]:
        return typing.get_type_hints(self.options_class)

    def add(self, layer: Layer) -> None:
        """A later layer wins, whichever name it has for an option."""
        self.context.layer = layer
        # An adapter names its own base, so it must come after the model.
        for key in sorted(layer, key=lambda key: key.startswith("adapter")):
            self.problems.pop(key, None)
            self.passed_over.pop(key, None)
            if layer[key] is None:
                self.options.pop(keys.RENAMED.get(key, key), None)
                continue
            try:
                result = self._meaning(key, layer[key])
            except UserError as error:
                self.problems[key] = str(error)
                continue
            if isinstance(result, str):
                self.passed_over[key] = result
                continue
            for name, value in result.items():
                self._set(name, value, key)

    def _meaning(self, key: str, value: Value) -> Layer | str:
        ours = fields_of(self.options_class)
        if OPTION_OF_RULE.get(key) in self.context.given:
            return f"--{OPTION_OF_RULE[key]} is given too"
        if key in RULES:
            return RULES[key](value, self.context)
        if key in keys.DONE_OTHERWISE:
            return {} if is_off(value) else keys.DONE_OTHERWISE[key]
        if key in keys.RENAMED or key in ours:
            return {keys.RENAMED.get(key, key): value}
        is_usual = str(value).lower() in keys.USUAL_VALUES[key] if key in keys.USUAL_VALUES else is_off(value)
        is_known = _is_foreign(key) or self.context.is_record_of_a_run or self.context.dialect != keys.TRAINER
        if (is_usual and is_known) or (keys.WITHOUT_EFFECT.fullmatch(key) and key not in keys.REASONS):
            self.without_effect.append(key)
            return {}
        close = unknown_option(key, ours).partition(". ")[2]
        raise UserError(keys.REASONS.get(key) or f"{self.context.script}.py has no such option. {close}")

    def _set(self, name: str, value: Value, key: str) -> None:
        ours = fields_of(self.options_class)
        if name not in ours:
            if not is_off(value):
                self.passed_over[key] = f"it does not apply to {self.context.script}.py"
            return
        choice = ours[name].metadata["one_of"]
        for other in [other for other in self.options if choice and ours[other].metadata["one_of"] == choice]:
            del self.options[other]
        self.options.pop(name, None)
        if value is not None:
            self.options[name] = _spelled_for(self._hints[name], value)
            self.origins[name] = key

    def finish(self) -> None:
        renames = self.context.datasets.renames
        if renames and "columns" not in self.options:
            self._set("columns", [f"{column}={part}" for column, part in renames.items()], "dataset_info.json")
        self._add_their_defaults()
        for name in self._unused():
            del self.options[name]
            if name not in self.their_defaults:
                self.without_effect.append(self.origins[name])
        for name, value in self.options.items():
            if not _fits(self._hints[name], value):
                self.problems[self.origins[name]] = f"as --{name} it must be {in_words(self._hints[name])}, not {value}"

    def _add_their_defaults(self) -> None:
        ours = fields_of(self.options_class)
        defaults = dict(keys.DEFAULTS[self.context.dialect])
        rank = str(self.options.get("lora_rank", 8))
        if self.context.dialect == keys.LLAMA_FACTORY and rank.isdecimal():
            defaults["lora_alpha"] = str(2 * int(rank))
        if "truncation_strategy" in defaults and "truncation_strategy" not in self.options:
            defaults["max_cut_share"] = "0.1"  # Nobody has asked for these cuts, which take the ends of answers.
        if self.context.dialect == keys.SWIFT:
            defaults["learning_rate"] = "1e-5" if self.options.get("train_type") == "full" else "1e-4"
        decided = {ours[name].metadata["one_of"] for name in self.options} - {None}
        for name, value in defaults.items():
            if name in ours and name not in self.options and ours[name].metadata["one_of"] not in decided:
                self._set(name, value, name)
                self.their_defaults.append(name)

    def _unused(self) -> list[str]:
        """They pass over the options of a tuner or a method that is not in use, and we would refuse those."""
        values = {name: default_of(declared) for name, declared in fields_of(self.options_class).items()}
        for name, value in self.options.items():
            values[name] = is_true(value) if isinstance(values[name], bool) else value
        unused = self.options_class.unused_with(values)
        for prefix, switch in SWITCH_OF_PREFIX.items():
            if is_off(self.options.get(switch)):
                unused |= {name for name in self.options if name.startswith(prefix)}
        return [name for name in self.options if name in unused]

    def describe(self) -> str:
        dialect = self.context.dialect
        lines = [f"These options of {dialect} were translated:"]
        for name, value in self.options.items():
            if self.origins[name] != name:
                lines.append(f"  {self.origins[name]} -> {shlex.join(_as_flags(name, value))}")
        kept = [name for name in self.their_defaults if name != "max_cut_share"]  # That one is ours.
        defaults = [flag for name in kept for flag in _as_flags(name, self.options.get(name))]
        if defaults:
            lines.append(f"The defaults of {dialect} differ from ours, and are kept: {shlex.join(defaults)}")
        lines += [f"{key} is passed over: {reason}" for key, reason in self.passed_over.items()]
        if self.without_effect:
            listed = textwrap.shorten(", ".join(dict.fromkeys(self.without_effect)), 400, placeholder=" and more")
            lines.append(f"These change nothing here: {listed}")
        return "\n".join(lines)


def _spelled_for(hint: Any, value: Value) -> Value:
    """They write `True`, and `50.0` for a whole number."""
    if not isinstance(value, str):
        return value
    if without_none(hint) is bool:
        return "true" if is_true(value) else "false" if is_off(value) else value
    return re.sub(r"^(\d+)\.0*$", r"\1", value) if without_none(hint) is int else value


def _fits(hint: Any, value: Value) -> bool:
    """Checks the choices and the shape. The parser checks numbers."""
    if typing.get_origin(without_none(hint)) is typing.Literal:
        return value in typing.get_args(without_none(hint))
    return isinstance(value, str) or (isinstance(value, list) and typing.get_origin(hint) is list)


def _as_flags(name: str, value: Value) -> list[str]:
    if isinstance(value, list):
        return [f"--{name}", *value]
    if value is None:
        return []
    return [f"--{name}={value}"] if str(value).startswith("-") else [f"--{name}", str(value)]
