"""Writes the files that `save_pretrained` would, with the weights of one decoder block in memory at a time."""

import json
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.modeling_utils import remove_tied_weights_from_state_dict, str_to_torch_dtype

from modeling.llm.deferred import reader_of

MAX_SHARD_SIZE = "50GB"  # transformers' default
_DTYPE_NAMES = {dtype: name for name, dtype in str_to_torch_dtype.items()}


def write_model(
    model: Any, dtype: torch.dtype, folder: Path, other_parts: Mapping[str, torch.Tensor] | None = None
) -> None:
    """The parameters may be deferred. They are stored in `dtype`, and buffers as they are.

    `other_parts` are further tensors to store, under their keys in the files.
    """
    _write_config(model, dtype, folder)

    tensors = model.state_dict(keep_vars=True)
    for name in model._keys_to_ignore_on_save or ():
        tensors.pop(name, None)
    tensors = remove_tied_weights_from_state_dict(tensors, model)
    shapes = {
        name: torch.empty_like(tensor, device="meta", dtype=dtype if isinstance(tensor, torch.nn.Parameter) else None)
        for name, tensor in tensors.items()
    }
    stored = revert_weight_conversion(model, shapes)
    others = {key: tensor for key, tensor in (other_parts or {}).items() if key not in stored}
    for key, tensor in others.items():
        stored[key] = torch.empty_like(tensor, device="meta", dtype=dtype if tensor.is_floating_point() else None)
    places = _lay_out(stored, model.num_parameters() + sum(map(torch.numel, others.values())), folder)
    for key, tensor in others.items():
        _write_at(places, {key: reader_of(tensor)().to(stored[key].dtype)})
    for names in _groups(tensors):
        values = {name: reader_of(tensors[name])().to(shapes[name].dtype) for name in names}
        _write_at(places, revert_weight_conversion(model, values))
        del values
    assert not places, f"{min(places)} was planned, but never written"


def write_tensors(shapes: Mapping[str, torch.Tensor], read: Callable[[str], torch.Tensor], folder: Path) -> None:
    """Writes a tensor like each of `shapes`, which lie on the meta device. One is in memory at a time."""
    places = _lay_out(dict(shapes), sum(map(torch.numel, shapes.values())), folder)
    for key, shape in shapes.items():
        _write_at(places, {key: read(key).to(shape.dtype)})


def _write_config(model: Any, dtype: torch.dtype, folder: Path) -> None:
    """With the model's own code, if it has any. `save_pretrained` would import DeepSpeed to do this."""
    model.config.dtype = dtype
    model.config.architectures = [type(model).__name__]
    if model._auto_class is not None:
        custom_object_save(model, folder, config=model.config)
    model.config.save_pretrained(folder)


def _groups(tensors: Mapping[str, Any]) -> list[list[str]]:
    """Names that are converted together, since one stored tensor may be made of several of a block's."""
    groups = defaultdict(list)
    for name in tensors:
        block = re.match(r".*?\.\d+\.", name)
        groups[block.group() if block else ".".join(name.split(".")[:-2])].append(name)
    return list(groups.values())


def _lay_out(stored: dict[str, torch.Tensor], parameters: int, folder: Path) -> dict[str, tuple[Path, int]]:
    """Writes the index and each file's header from meta tensors. Returns the file and the offset of each key."""
    unshared = {key: tensor.new_empty(tensor.shape) for key, tensor in stored.items()}  # a view would count as its base
    split = split_torch_state_dict_into_shards(unshared, max_shard_size=MAX_SHARD_SIZE)
    if split.is_sharded:
        index = {"metadata": {"total_parameters": parameters, **split.metadata}, "weight_map": split.tensor_to_filename}
        text = json.dumps(index, indent=2, sort_keys=True) + "\n"
        (folder / "model.safetensors.index.json").write_text(text, encoding="utf-8")
    places = {}
    for file, keys in split.filename_to_tensors.items():
        offsets = _write_header({key: stored[key] for key in keys}, folder / file)
        places.update({key: (folder / file, offset) for key, offset in offsets.items()})
    return places


def _write_header(tensors: dict[str, torch.Tensor], path: Path) -> dict[str, int]:
    """The safetensors library writes only what is in memory as a whole, and a shard may be most of the model.

    A file is the length of a JSON header in 8 bytes, that header, and the tensors' bytes without gaps.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key in sorted(tensors, key=lambda key: (-tensors[key].itemsize, key)):  # wide types first keeps all aligned
        tensor = tensors[key]
        span = [end, end + tensor.nbytes]
        header[key] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
        end += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    return {key: 8 + len(text) + header[key]["data_offsets"][0] for key in tensors}


def _write_at(places: dict[str, tuple[Path, int]], tensors: Mapping[str, torch.Tensor]) -> None:
    """Takes each key out of `places` as it is written."""
    for key, tensor in tensors.items():
        path, offset = places.pop(key)
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
