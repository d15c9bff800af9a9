"""The mean of several sets of weights, one tensor at a time."""

from collections.abc import Iterator, Mapping

import torch

from trainyard.errors import UserError

Weights = Mapping[str, torch.Tensor]


class MeanWeights(Mapping[str, torch.Tensor]):
    """A tensor of whole numbers, such as a counter, is taken from the last set."""

    def __init__(self, by_source: Mapping[str, Weights]) -> None:
        self._by_source = by_source
        *_, (self._last_source, self._last) = by_source.items()
        for source, weights in by_source.items():
            unshared = set(weights).symmetric_difference(self._last)
            if unshared:
                raise UserError(f"{source} and {self._last_source} are different models: one lacks {min(unshared)}")

    def __getitem__(self, name: str) -> torch.Tensor:
        last = self._last[name]
        if len(self._by_source) == 1 or not last.is_floating_point():
            return last
        total = torch.zeros(last.shape, dtype=torch.float64)
        for source, weights in self._by_source.items():
            tensor = weights[name]
            if tensor.shape != last.shape:
                raise UserError(f"{source} and {self._last_source} are different models: {name} has other sizes")
            total += tensor
        return (total / len(self._by_source)).to(last.dtype)

    def __contains__(self, name: object) -> bool:
        return name in self._last

    def __iter__(self) -> Iterator[str]:
        return iter(self._last)

    def __len__(self) -> int:
        return len(self._last)
