from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from modeling.chunked_head import ChunkedHead, LogitShape


class Scores(NamedTuple):
    losses: torch.Tensor
    hits: torch.Tensor
    errors: Any


@dataclass(frozen=True)
class Softmax:
    shape: LogitShape = LogitShape()
    smoothing: float = 0.0
    compiled: bool = False

    def chunks(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        with_errors: bool,
    ) -> Iterator[tuple[slice, Scores]]:
        head = ChunkedHead(weight, bias, hidden.dtype, self.shape, self.compiled)
        mean_weight = self.smoothing * head.classes / (head.classes - 1)
        for chunk in head.chunks(hidden):
            scores = head.score(hidden[chunk], targets[chunk], with_means=True, with_grad=False)
            losses = (mean_weight - 1) * scores.log_probs - mean_weight * scores.mean_log_probs
            errors = None
            if with_errors:
                score_grads = losses.new_tensor([mean_weight - 1, 0, -mean_weight]).expand(len(losses), 3)
                errors = head.output_grad(hidden[chunk], targets[chunk], score_grads)[:, : head.classes]
            yield chunk, Scores(losses, scores.hits, errors)
