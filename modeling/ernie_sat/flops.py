"""The arithmetic of a training step, from the lengths of its utterances. Empty slots of the bins do not count."""

from typing import Any

from modeling.ernie_sat.config import ErnieSatConfig, Stack
from modeling.flop_counting import PASSES


def training_flops(config: ErnieSatConfig, batch: dict[str, Any]) -> float:
    """Of the forward and the backward pass. The head for hidden phones is too small to matter."""
    lengths = [frames + phones for frames, phones in zip(batch["frame_counts"], batch["phone_counts"], strict=True)]
    multiplications = sum(batch["frame_counts"]) * _per_frame(config)
    for stack in (config.encoder, config.decoder):
        if stack is not None:
            multiplications += stack.blocks * _per_block(config.hidden_size, stack, lengths)
    return PASSES * 2.0 * multiplications


def _per_block(width: int, stack: Stack, lengths: list[int]) -> int:
    feed_forwards = 4 * width * stack.feed_forward_size * stack.feed_forward_kernel
    attention_projections = 4 * width**2
    convolution_module = 3 * width**2 + width * stack.convolution_kernel
    position_keys = max(lengths) * width**2
    attention = 3 * width * sum(length**2 for length in lengths)  # content scores, position scores and values
    return sum(lengths) * (feed_forwards + attention_projections + convolution_module) + position_keys + attention


def _per_frame(config: ErnieSatConfig) -> int:
    bins = config.features.n_mels
    channels = config.postnet_channels
    input_and_output = 2 * bins * config.hidden_size
    if config.postnet_layers < 2:
        return input_and_output + config.postnet_layers * config.postnet_kernel * bins**2
    return input_and_output + config.postnet_kernel * (2 * bins * channels + (config.postnet_layers - 2) * channels**2)
