"""L-CNN's losses. Each is normalised within an image, and summed over the images."""

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

Sums = dict[str, torch.Tensor]


def heatmap_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The mean binary cross-entropy over an image's cells. Both tensors are [images, rows, columns]."""
    cells = targets[0].numel()
    return binary_cross_entropy_with_logits(logits, targets, reduction="sum") / cells


def offset_loss(offsets: torch.Tensor, true_offsets: torch.Tensor, junction_maps: torch.Tensor) -> torch.Tensor:
    """The mean L1 error over the cells that hold a junction. The offsets are [images, 2, rows, columns]."""
    errors = (offsets - true_offsets).abs().sum(1) * junction_maps  # [images, rows, columns]
    error_sums = errors.sum((1, 2))
    junction_counts = junction_maps.sum((1, 2)).clamp_min(1)
    return (error_sums / junction_counts).sum()


def candidate_losses(logits: torch.Tensor, is_true: torch.Tensor, is_real: torch.Tensor) -> Sums:
    """The verifier's mean binary cross-entropy over an image's true candidates, and that over its false ones.

    All three tensors are [images, slots]. The slots that are not real only fill up a row.
    """
    losses = binary_cross_entropy_with_logits(logits, is_true.float(), reduction="none")
    is_positive = is_true & is_real
    is_negative = ~is_true & is_real
    masks = torch.stack([is_positive, is_negative])  # [2, images, slots]
    means = (losses * masks).sum(2) / masks.sum(2).clamp_min(1)  # [2, images]
    positive_loss, negative_loss = means.sum(1)
    return {"lpos_loss": positive_loss, "lneg_loss": negative_loss}
