"""Reads the files of a transformers model one weight at a time, under the names that the model has in memory.

The two often differ: transformers renames stored keys, adds the base model's prefix, and stacks the experts of a layer
into one tensor. Its own rules for that are applied here.
"""

import copy
import json
import logging
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.modeling_utils import load_state_dict

from modeling.llm.deferred import defer

logger = logging.getLogger(__name__)
_WHOLE_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference; each may be split, with an index
_DERIVED_KEYS = (r"rotary_emb\.inv_freq", r"position_ids$")  # buffers that older releases of transformers stored


def weight_files(folder: Path) -> list[Path]:
    """Lists the files that `from_pretrained` would read."""
    for name in _WHOLE_FILES:
        if (folder / name).is_file():
            return [folder / name]
        index = folder / f"{name}.index.json"
        if index.is_file():
            shards = json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()
            return [folder / shard for shard in sorted(set(shards))]
    raise OSError(f"it has no {' or '.join(_WHOLE_FILES)}, nor an index of their shards")


@dataclass
class _Recipe:
    """How stored tensors become one or more of the model's."""

    first_name: str
    converter: Any
    """None for a tensor that is taken as it is."""
    keys: list[tuple[str, str | None]] = field(default_factory=list)
    """Each stored key, with the converter's pattern that it matches."""


class StoredWeights:
    def __init__(self, folder: Path, skeleton: Any) -> None:
        self._skeleton = copy.deepcopy(skeleton)  # converters look shapes up in it, and the original will be tuned
        self._files: dict[str, Path] = {}
        self._open_pickle: dict[Path, dict[str, torch.Tensor]] = {}
        headers: dict[str, torch.Tensor] = {}
        for file in weight_files(folder):
            tensors = load_state_dict(str(file), map_location="meta")
            headers.update(tensors)
            self._files.update(dict.fromkeys(tensors, file))

        self._headers = headers
        self.unused_keys: list[str] = []
        self.shapes: dict[str, torch.Size] = {}
        self._recipes: dict[str, _Recipe] = {}
        conversions = get_model_conversion_mapping(self._skeleton)
        for recipe in self._plan(conversions):
            try:
                converted = self._convert(recipe, headers.__getitem__)
            except RuntimeError as error:  # one of the experts is missing, say
                raise ValueError(f"the stored parts of {recipe.first_name} do not fit together: {error}") from None
            for name, tensor in converted.items():
                self._recipes[name] = recipe
                self.shapes[name] = tensor.shape
        self.used_conversions = [conversion for conversion in conversions if conversion.was_used()]

    def read(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        return self._convert(self._recipes[name], lambda key: self._read_key(key).to(dtype))[name].contiguous()

    def other_parts(self) -> dict[str, torch.Tensor]:
        """The stored tensors that the model has no place for, such as a vision tower's, as deferred parameters."""
        parts: dict[str, torch.Tensor] = {}
        for key in self.unused_keys:
            if not _matches(key, _DERIVED_KEYS):
                parts[key] = parameter = torch.nn.Parameter(self._headers[key], requires_grad=False)
                defer(parameter, partial(self._read_key, key))
        return parts

    def _plan(self, conversions: list[Any]) -> list[_Recipe]:
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        wanted = self._skeleton.state_dict()
        prefix = self._skeleton.base_model_prefix
        recipes: dict[str, _Recipe] = {}
        for key in sorted(self._files, key=dot_natural_key):  # expert 2 comes before expert 10
            name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
            if name not in wanted and key in wanted:
                name, pattern = key, None
            if name in wanted:
                recipes.setdefault(name, _Recipe(name, converter_of.get(pattern))).keys.append((key, pattern))
            else:
                self.unused_keys.append(key)
        return list(recipes.values())

    def _convert(self, recipe: _Recipe, read_key: Any) -> dict[str, torch.Tensor]:
        if recipe.converter is None:
            key, _ = recipe.keys[0]
            return {recipe.first_name: read_key(key)}
        converter = copy.deepcopy(recipe.converter)
        for key, pattern in recipe.keys:
            converter.add_tensor(recipe.first_name, key, pattern, partial(read_key, key))
        results = converter.convert(recipe.first_name, model=self._skeleton, config=self._skeleton.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}

    def _read_key(self, key: str) -> torch.Tensor:
        file = self._files[key]
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as opened:  # closed at once, so that the pages that were read are let go
                return opened.get_tensor(key)
        if file not in self._open_pickle:  # a pickle opens only as a whole, so the last one stays mapped
            self._open_pickle.clear()
            self._open_pickle[file] = load_state_dict(str(file))
        return self._open_pickle[file][key].clone()


def attach(model: Any, stored: StoredWeights) -> list[str]:
    """Defers the parameters of a skeleton to the files, and reads its buffers. Returns the names that they lack."""
    fp32_patterns = model._get_dtype_plan(model.dtype)
    names_of: dict[int, list[str]] = defaultdict(list)  # tied weights have several
    tensors = model.state_dict(keep_vars=True)
    for name, tensor in tensors.items():
        names_of[id(tensor)].append(name)

    missing = []
    for names in names_of.values():
        tensor = tensors[names[0]]
        name = next((name for name in names if name in stored.shapes), None)
        if name is None:
            missing.append(names[0])
            continue
        if stored.shapes[name] != tensor.shape:
            raise ValueError(
                f"{name} is stored as {list(stored.shapes[name])}, but its config makes it {[*tensor.shape]}"
            )
        dtype = torch.float32 if _matches(name, fp32_patterns) else tensor.dtype
        if isinstance(tensor, torch.nn.Parameter):
            tensor.data = tensor.data.to(dtype)
            defer(tensor, partial(stored.read, name, dtype))
        else:
            tensor.data = stored.read(name, dtype).clone()
    model._weight_conversions = stored.used_conversions  # an export writes the stored layout back
    return [name for name in missing if not _matches(name, model._keys_to_ignore_on_load_missing)]


def has_head_of_its_own(model: Any, stored: StoredWeights) -> bool:
    """Whether the config ties the head to the embedding while the files hold two matrices, as merged adapters may."""
    embedding = model.get_input_embeddings().weight
    names = [name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter is embedding]
    if len(names) != 2 or not all(name in stored.shapes for name in names):
        return False
    return not torch.equal(stored.read(names[0], embedding.dtype), stored.read(names[1], embedding.dtype))


def unused_names(model: Any, stored: StoredWeights) -> list[str]:
    expected = [*_DERIVED_KEYS, *(model._keys_to_ignore_on_load_unexpected or ())]
    return [key for key in stored.unused_keys if not _matches(key, expected)]


def warn_of_unused(model: Any, stored: StoredWeights, source: str) -> None:
    unused = unused_names(model, stored)
    if unused:
        logger.warning("%s has %d weight(s) that the model does not use, such as %s", source, len(unused), unused[0])


def _matches(name: str, patterns: Any) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())
