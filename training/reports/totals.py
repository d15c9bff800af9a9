"""Running sums and counts, from which every reported mean is taken."""

from collections.abc import Mapping
from typing import Any

import torch

from training.launch.world import World


class Totals:
    """Sums are this rank's and stay on the device. Counts are plain numbers over all ranks."""

    def __init__(self) -> None:
        self.sums: dict[str, torch.Tensor] = {}
        self.counts: dict[str, float] = {}

    def add_sums(self, sums: Mapping[str, torch.Tensor]) -> None:
        for name, value in sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + value.detach().double()

    def add_counts(self, counts: Mapping[str, float]) -> None:
        for name, count in counts.items():
            self.counts[name] = self.counts.get(name, 0.0) + count

    def means(self, world: World) -> dict[str, float]:
        sums = world.sum(self._plain_sums())
        return {name: sums[name] / self.counts[name] if self.counts[name] else 0.0 for name in self.sums}

    def _plain_sums(self) -> dict[str, float]:
        if not self.sums:
            return {}
        device = next(iter(self.sums.values())).device
        values = torch.stack([value.to(device).reshape(()) for value in self.sums.values()])
        return dict(zip(self.sums, values.tolist(), strict=True))

    def state(self, world: World) -> dict[str, Any]:
        # Kept apart by rank, since adding them now would round differently from an unbroken run.
        return {"sums": world.gather(self._plain_sums()), "counts": dict(self.counts)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any], world: World) -> "Totals":
        totals = cls()
        if state:
            totals.counts = dict(state["counts"])
            for name in state["sums"][0]:
                # On fewer ranks than before, each one takes over the sums of several.
                total = sum(sums[name] for sums in state["sums"][world.rank :: world.size])
                totals.sums[name] = torch.tensor(total, dtype=torch.float64, device=world.device)
        return totals


def with_total_loss(means: Mapping[str, float], loss_weights: Mapping[str, float]) -> dict[str, float]:
    """The means with each loss term weighted, so that the terms add up to `loss`."""
    terms = {name: weight * means[name] for name, weight in loss_weights.items() if name in means}
    metrics = {"loss": 0.0, **means, **terms}  # the total comes first in a record
    metrics["loss"] = sum(terms.values())
    return metrics
