"""The parts of a vision-language model, and what its forward pass needs beside the tokens."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from modeling.packed_attention import PACKED


def vision_parts(model: Any) -> tuple[set[nn.Module], set[nn.Module]]:
    """The modules of the vision tower, and those of the projector: all else that is not the language model."""
    language = {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}
    encoder = model.get_encoder(modality="image")
    in_encoder = set() if encoder is model else set(encoder.modules())
    tower: set[nn.Module] = set()
    projector: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module not in language:
            # Qwen keeps its projector inside the tower, as the "merger".
            is_tower = module in in_encoder and "merger" not in name
            (tower if is_tower else projector).add(module)
    return tower, projector


def set_attention(model: Any, attention: str) -> None:
    """Our packed attention is causal, so it is for the decoder alone. A vision tower keeps the one that it has."""
    config = model.config
    parts = {name: getattr(config, name, None) for name in config.sub_configs}
    kept = {
        name: part._attn_implementation for name, part in parts.items() if part not in (None, config.get_text_config())
    }
    model.set_attn_implementation(attention)
    if attention == PACKED and kept:
        model.set_attn_implementation(kept)


def with_spare_row(batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """Adds the row, if there is one, whose only job is to make the vision tower run. It has no targets."""
    spare = batch["images"]["spare_row"]
    if spare is None:
        return batch
    return {
        **batch,
        "tokens": torch.cat([batch["tokens"], spare]),
        "positions": torch.cat([batch["positions"], torch.arange(len(spare), device=spare.device)]),
        "lengths": [*batch["lengths"], len(spare)],
        "targets_per_row": [*batch["targets_per_row"], 0],
    }


def padded_image_inputs(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The pixels, and each of the processor's marks of the tokens as [rows, longest]."""
    marks = batch["images"]["token_marks"]
    padded = {name: _padded(values, batch["lengths"]) for name, values in marks.items()}
    return {**batch["images"]["pixels"], **padded}


def packed_image_inputs(model: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    """The same for rows that are laid end to end. Qwen also gets the time, row and column of each token."""
    images = batch["images"]
    inputs = {**images["pixels"], **{name: values[None] for name, values in images["token_marks"].items()}}
    find_positions = getattr(model.base_model, "get_rope_index", None)
    if find_positions:
        is_token = _padded(torch.ones_like(batch["tokens"]), batch["lengths"])
        known = {"input_ids": _padded(batch["tokens"], batch["lengths"]), "attention_mask": is_token}
        known.update(padded_image_inputs(batch))
        wanted = inspect.signature(find_positions).parameters
        positions, _ = find_positions(**{name: value for name, value in known.items() if name in wanted})
        inputs["position_ids"] = positions[:, is_token.bool()][:, None]  # [3, 1, tokens]
    return inputs


def _padded(values: torch.Tensor, lengths: list[int]) -> torch.Tensor:
    return pad_sequence(list(values.split(lengths)), batch_first=True)
