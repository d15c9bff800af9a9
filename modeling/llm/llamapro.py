"""LLaMA-Pro (arXiv 2401.02415): copies of blocks are inserted as identities, and only they train."""

import copy
import re
from typing import Any

import torch

from modeling.llm.blocks import find_blocks
from modeling.llm.probe import agree, sample_states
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
    return [block for block in range(layers) for _ in range(1 + (block in ends) * new_blocks // groups)]


def deepen(model: Any, source: ModelSource, new_blocks: int, groups: int) -> Any:
    """Built from a longer config, so that it is the very model that transformers loads from the export."""
    prefix, blocks = find_blocks(model)
    order = block_order(len(blocks), new_blocks, groups)
    config = copy.deepcopy(source.config)
    text_config = config.get_text_config()
    for name, value in vars(text_config).copy().items():
        if isinstance(value, list) and len(value) == len(blocks) and "layer" in name:
            setattr(text_config, name, [value[block] for block in order])
    text_config.num_hidden_layers = len(order)

    weights = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(f"{prefix}.")}
    copies = [index for index in range(1, len(order)) if order[index] == order[index - 1]]
    for index, block in enumerate(order):
        for name, tensor in blocks[block].state_dict().items():
            if index in copies:
                tensor = torch.zeros_like(tensor) if _WRITERS.search(name) else tensor.clone()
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
    if model.device.type != "meta" and not agree(sample_states(deeper.to(model.device)), sample_states(model), model):
        raise refusal
    deeper.requires_grad_(False)
    for index in copies:
        deeper.get_submodule(prefix)[index].requires_grad_(True)
    if source.gives_rewards:
        deeper.score.requires_grad_(True)
    return deeper
