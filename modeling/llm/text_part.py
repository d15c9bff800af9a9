"""For some models with a vision tower, transformers' causal language model is only the text part.

Qwen3.5's `model.language_model.layers` are then `model.layers`. We train that part, but an adapter is stored under the
names of the whole model, which is what other tools put it on.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def names_in_whole_model(model: Any, base_config: Any) -> dict[str, str]:
    """Maps the names of the model's children to theirs in the base. It is empty if the model is the whole base."""
    if type(model.config) is type(base_config) or type(base_config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return {}
    with torch.device("meta"):
        whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(base_config)](base_config)
    ours = _names_of_ends(model)
    theirs = _names_of_ends(whole)
    return {ours[end]: theirs[end] for end in ours.keys() & theirs.keys() if ours[end] != theirs[end]}


def renamed(name: str, prefixes: Mapping[str, str]) -> str:
    for old, new in prefixes.items():
        if f"{name}.".startswith(f"{old}."):
            return new + name.removeprefix(old)
    return name


def rename_in_adapter_config(config: Any, prefixes: Mapping[str, str]) -> None:
    """Covers the settings of a peft config that hold full names."""
    for setting in ("target_modules", "feedforward_modules", "modules_to_save", "rank_pattern"):
        names = getattr(config, setting, None)
        if isinstance(names, dict):
            setattr(config, setting, {renamed(name, prefixes): value for name, value in names.items()})
        elif isinstance(names, list | set):
            setattr(config, setting, type(names)(renamed(name, prefixes) for name in names))


def as_patterns(prefixes: Mapping[str, str]) -> dict[str, str]:
    """The same renaming, for peft's `key_mapping`."""
    return {rf"^{re.escape(old)}\.": f"{new}." for old, new in prefixes.items()}


def _names_of_ends(model: Any) -> dict[str, str]:
    """The decoder is known as the owner of the embedding, which holds in every architecture that has this split."""
    names = {module: name for name, module in model.named_modules()}
    ends = {"decoder": names[model.get_input_embeddings()].rpartition(".")[0]}
    if model.get_output_embeddings() is not None:
        ends["head"] = names[model.get_output_embeddings()]
    return ends
