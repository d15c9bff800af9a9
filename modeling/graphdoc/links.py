"""Says which regions of a form belong together: for each region, which of those around it are its keys."""

import math

import torch
from torch import nn

from modeling.graphdoc.config import FRAME, GraphDocConfig

CANDIDATES = 128
"""A region's keys are sought among this many of its nearest regions, which keeps the cost linear."""
_GEOMETRY_SIZE = 24
_WIDTH = 64


class LinkHead(nn.Module):
    def __init__(self, config: GraphDocConfig) -> None:
        super().__init__()
        inputs = config.hidden_size + len(config.classes)
        self.dropout = nn.Dropout(config.dropout)
        self.as_value = nn.Linear(inputs, _WIDTH)
        self.as_key = nn.Linear(inputs, _WIDTH, bias=False)
        self.geometry = nn.Sequential(nn.Linear(_GEOMETRY_SIZE, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, _WIDTH))
        self.pair = nn.Sequential(nn.GELU(), nn.Linear(_WIDTH, _WIDTH), nn.GELU())
        self.rivals = nn.Linear(_WIDTH, _WIDTH, bias=False)
        self.score = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, 1))
        nn.init.constant_(self.score.get_parameter("2.bias"), -4.0)  # Few pairs are links.

    def forward(
        self, states: torch.Tensor, class_logits: torch.Tensor, boxes: torch.Tensor, candidates: torch.Tensor
    ) -> torch.Tensor:
        """Gives a logit for each of `candidates` [nodes, k], which are indices of nodes and -1 for padding."""
        classes = class_logits.detach().softmax(1)
        nodes = torch.cat([self.dropout(states), 4 * classes.to(states.dtype)], dim=1)
        keys = candidates.clamp_min(0)
        geometry = self.geometry(_pair_geometry(boxes[:, None].float(), boxes[keys].float()))
        pairs = self.pair(self.as_value(nodes)[:, None] + self.as_key(nodes)[keys] + geometry)  # [nodes, k, width]
        # Most regions have one key at most, so each candidate is shown the best of what the others have.
        best = pairs.masked_fill(candidates[..., None] < 0, -1).amax(1, keepdim=True)
        return self.score(pairs + self.rivals(best))[..., 0].float()


def _pair_geometry(value: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """From the boxes [nodes, 1, 4] and [nodes, k, 4] to [nodes, k, _GEOMETRY_SIZE]. Each part is given for x and y."""
    value = value.expand_as(key)
    value_start, value_end = value.chunk(2, dim=-1)
    key_start, key_end = key.chunk(2, dim=-1)
    value_size = value_end - value_start + 1
    key_size = key_end - key_start + 1
    overlap = torch.minimum(value_end, key_end) - torch.maximum(value_start, key_start)
    centres = (value_start + value_end - key_start - key_end) / 2
    distances = [value_start - key_start, value_end - key_end, value_start - key_end, key_start - value_end, centres]
    lengths = torch.cat([*distances, overlap, value_size, key_size], dim=-1)
    shares = torch.cat([overlap / value_size, overlap / key_size, centres / value_size], dim=-1)
    on_a_log_scale = lengths.sign() * lengths.abs().log1p() / math.sqrt(math.log(FRAME))
    return torch.cat([on_a_log_scale, 2 * shares.tanh(), 4 * centres / FRAME], dim=-1)


def found_links(logits: torch.Tensor, candidates: torch.Tensor, first_node: int = 0) -> dict[tuple[int, int], float]:
    """The probability of each likely link of one page, by the numbers of its key and its value among the regions.

    Both tensors are the page's rows, [nodes, k]. `first_node` is the index of its global node in the batch.
    """
    nodes, columns = ((logits > 0) & (candidates >= 0)).nonzero().T
    keys = candidates[nodes, columns] - first_node - 1
    pairs = zip(keys.tolist(), (nodes - 1).tolist(), strict=True)
    return dict(sorted(zip(pairs, logits[nodes, columns].sigmoid().tolist(), strict=True)))
