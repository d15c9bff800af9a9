"""Between the texts of a form and a script's flags. An empty field is never sent, so the script's default applies."""

import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from training import command_line
from training.startup import settle_options
from trainyard.errors import UserError

Texts = Mapping[str, str | None]


@dataclass(frozen=True)
class Field:
    name: str
    help: str
    group: str
    choices: tuple[str, ...]
    is_list: bool
    is_text: bool
    """Spaces around its value count."""


def as_text(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(as_text, value))
    return "" if value is None else command_line.as_typed(value)


@dataclass(frozen=True)
class Form:
    script: str
    options: Any
    """The script's dataclass."""

    @cached_property
    def fields(self) -> dict[str, Field]:
        hints, fields = typing.get_type_hints(self.options), {}
        for name, declared in command_line.fields_of(self.options).items():
            hint, about = command_line.without_none(hints[name]), declared.metadata
            is_literal, is_list = (typing.get_origin(hint) is origin for origin in (typing.Literal, list))
            choices = ("true", "false") if hint is bool else typing.get_args(hint) if is_literal else ()
            fields[name] = Field(
                name, about["help"], about["group"], choices, is_list, hint is str and not about["is_path"]
            )
        return fields

    def flags(self, texts: Texts) -> list[str]:
        """A list has an item a line."""
        flags = []
        for name, field in self.fields.items():
            if not (text := texts.get(name) or "").strip():
                continue
            if field.is_list:
                flags += [f"--{name}", *filter(None, map(str.strip, text.splitlines()))]
            else:
                text = text if field.is_text else text.strip()
                flags += [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]
        return flags

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        declared = {
            name: command_line.default_of(field) for name, field in command_line.fields_of(self.options).items()
        }
        return declared | (self.options.defaults_for(given) if hasattr(self.options, "defaults_for") else {})


@dataclass(frozen=True)
class TrainingForm(Form):
    title: str = ""

    def outlook(self, texts: Texts) -> tuple[dict[str, Any], set[str]]:
        """The defaults that go with what is typed so far, and the options that do not apply."""
        typed = {name: text.strip() for name, text in texts.items() if name in self.fields and text and text.strip()}
        given = {name: text == "true" if "true" in self.fields[name].choices else text for name, text in typed.items()}
        defaults = self.defaults(given)
        return defaults, self.options.unused_with(defaults | given)

    def flags(self, texts: Texts) -> list[str]:
        _, unused = self.outlook(texts)
        return super().flags({name: text for name, text in texts.items() if name not in unused})

    def read(self, flags: Sequence[str]) -> dict[str, Any]:
        if {"-h", "--help"} & set(flags):
            raise UserError("--help starts no run")
        return command_line.read_given(self.options, flags)

    def check(self, given: Mapping[str, Any], processes: int = 1) -> Any:
        """As the script does when it starts. Nothing is read but config files."""
        return settle_options(self.options, given, self.script, processes)[0]

    def without_defaults(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """A `config.yaml` has every option. Those that the user did not choose should go on following the others."""
        defaults = self.defaults({name: value for name, value in stored.items() if value != []})
        chosen = {name: value for name, value in stored.items() if value != defaults[name]}
        try:
            return chosen if self.check(chosen) == self.check(stored) else dict(stored)
        except UserError:
            return chosen


@dataclass(frozen=True)
class Kind:
    """What one tab trains."""

    name: str
    """Also the folder of its recipes."""
    title: str
    forms: Sequence[TrainingForm]
    main_options: Sequence[str]
    trial: Form
    """The script that uses a trained model."""
    trial_options: Sequence[str]
    trial_output: str | None
    """The name that its `--output` gets, or None where the result is printed."""

    def form_of(self, script: str) -> TrainingForm:
        if not (forms := [form for form in self.forms if form.script == script]):
            raise UserError(f"{script} is none of: {', '.join(form.script for form in self.forms)}")
        return forms[0]

    def read_recipe(self, recipe: str) -> tuple[TrainingForm, dict[str, Any]]:
        """It is for the first script that knows all its options."""
        errors = []
        for form in self.forms:
            try:
                return form, form.read([f"--config={recipe}"])
            except UserError as error:
                errors.append(error)
        raise errors[0]
