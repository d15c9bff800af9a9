"""LLaMA-Pro (arXiv 2401.02415): copies of blocks are inserted as identities, and only they train."""

import copy
import re
from functools import partial
from typing import Any

import torch

from llm_training.cut_down import block_by_block
from llm_training.probe import agree, sample_states
from modeling.llm.blocks import find_blocks, per_block_settings
from modeling.llm.deferred import CPU, DeferredParameter, defer, deferred_parameters
from modeling.llm.source import ModelSource
from trainyard.errors import UserError

# The layers through which attention and the MLP write to the residual stream.
_WRITERS = re.compile(r"(^|\.)(o_proj|out_proj|c_proj|dense|wo|down_proj|dense_4h_to_h|fc2|fc_out|w2)(_bias|\.|$)")


def block_order(layers: int, new_blocks: int, groups: int) -> list[int]:
    """The original block behind each block of the deeper model. The copies end groups of near-equal size."""
    if new_blocks % groups or groups > layers:
        raise UserError(
            f"--llamapro_num_groups {groups} must divide --llamapro_num_new_blocks, and be at most {layers}"
        )
    ends = {(group + 1) * layers // groups - 1 for group in range(groups)}
    order = []
    for block in range(layers):
        order.append(block)
        if block in ends:
            order += [block] * (new_blocks // groups)
    return order


def deepen(model: Any, source: ModelSource, new_blocks: int, groups: int, device: torch.device = CPU) -> Any:
    """Built from a longer config, so that it is the very model that transformers loads from the export.

    A model with deferred parameters stays deferred, and is checked on `device`.
    """
    prefix, blocks = find_blocks(model)
    order = block_order(len(blocks), new_blocks, groups)
    config = copy.deepcopy(source.config)
    text_config = config.get_text_config()
    for name, value in per_block_settings(config, len(blocks)).items():
        setattr(text_config, name, [value[block] for block in order])
    text_config.num_hidden_layers = len(order)

    tensors = model.state_dict(keep_vars=True)
    weights = {name: tensor for name, tensor in tensors.items() if not name.startswith(f"{prefix}.")}
    copies = [index for index in range(1, len(order)) if order[index] == order[index - 1]]
    for index, block in enumerate(order):
        for name, tensor in blocks[block].state_dict(keep_vars=True).items():
            if index in copies:
                tensor = copy.deepcopy(tensor)
                if _WRITERS.search(name):
                    _set_to_zero(tensor)
            weights[f"{prefix}.{index}.{name}"] = tensor
    deeper = source.skeleton(model.dtype, config)
    refusal = UserError(f"--train_type llamapro does not fit {type(model).__name__}: its new blocks are no identities")
    try:
        deeper.load_state_dict(weights, assign=True)
    except RuntimeError:  # the kind of a block depends on its number
        raise refusal from None
    deeper.tie_weights()
    if not source.gives_rewards:
        deeper.generation_config = model.generation_config
    if not _gives_same_states(deeper, model, device):
        raise refusal
    deeper.requires_grad_(False)
    for index in copies:
        deeper.get_submodule(prefix)[index].requires_grad_(True)
    if source.gives_rewards:
        deeper.score.requires_grad_(True)
    return deeper


def _set_to_zero(tensor: torch.Tensor) -> None:
    if isinstance(tensor, DeferredParameter):
        defer(tensor, partial(torch.zeros, tensor.shape, dtype=tensor.dtype))
    else:
        tensor.data.zero_()


def _gives_same_states(deeper: Any, model: Any, device: torch.device) -> bool:
    if deferred_parameters(model):
        with block_by_block(deeper, device):
            states = sample_states(deeper)
        with block_by_block(model, device):
            return agree(states, sample_states(model), model)
    if model.device.type == "meta":  # a skeleton has no values to compare
        return True
    return agree(sample_states(deeper.to(model.device)), sample_states(model), model)
