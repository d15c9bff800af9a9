"""The losses that GraphDoc's heads have. Each is a sum over its rows."""

import torch
from torch import nn

IGNORED = -100
"""The target of a row that has no loss."""
_VARIANCE_EPSILON = 1e-5


def classification_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The cross-entropy of logits [rows, classes] and targets [rows]."""
    return nn.functional.cross_entropy(logits.float(), targets, ignore_index=IGNORED, reduction="sum")


def link_loss(logits: torch.Tensor, is_link: torch.Tensor, is_candidate: torch.Tensor) -> torch.Tensor:
    """The binary cross-entropy of each candidate pair. All three are [nodes, k]."""
    losses = nn.functional.binary_cross_entropy_with_logits(logits, is_link.float(), reduction="none")
    return (losses * is_candidate).sum()


def regression_loss(predicted: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """The smooth L1 loss of two tensors [rows, channels], averaged over the channels."""
    channels = target.shape[1]
    return nn.functional.smooth_l1_loss(predicted.float(), target, reduction="sum") / channels


def standardised_by_page(features: torch.Tensor, page_of_node: torch.Tensor, pages: int) -> torch.Tensor:
    """Gives each channel of `features` [nodes, channels] a mean of 0 and a variance of 1 over each page's nodes.

    The backbone that makes the `mvm` target is being trained, and no loss holds its scale. A vector that all regions
    share soon grows to ten times their differences. Raw features run away from the head, and features that are
    normalised one by one are all alike. This leaves what sets a region apart, and does not depend on the batch.
    """

    def page_sums(values: torch.Tensor) -> torch.Tensor:
        """Gives each node the sum over its page."""
        sums = values.new_zeros(pages, values.shape[1]).index_add_(0, page_of_node, values)
        return sums[page_of_node]

    page_sizes = page_sums(torch.ones_like(features[:, :1]))
    centred = features - page_sums(features) / page_sizes
    variance = page_sums(centred.square()) / page_sizes
    return centred * (variance + _VARIANCE_EPSILON).rsqrt()
