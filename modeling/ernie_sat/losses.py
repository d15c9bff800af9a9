"""The terms of ERNIE-SAT's loss. Each is a sum over a micro-batch, and the loop divides it by its count."""

import torch
from torch import nn


def masked_l1_loss(predicted: torch.Tensor, target: torch.Tensor, is_masked: torch.Tensor) -> torch.Tensor:
    """The absolute error of the masked frames. The mels are [frames, bins], and `is_masked` is [frames]."""
    frame_errors = (predicted.float() - target).abs().sum(dim=1)  # [frames]
    # Picking the masked frames out instead would make the host wait for the device.
    return frame_errors.masked_fill(~is_masked, 0).sum()


def phone_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The cross-entropy of the hidden phones. `logits` is [hidden phones, vocabulary]."""
    return nn.functional.cross_entropy(logits, targets, reduction="sum")
