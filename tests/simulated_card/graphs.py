"""Stands in for a CUDA graph."""

import torch

from tests.simulated_card.memory import on_host, tensors_in
from tests.simulated_card.notes import CUDA_GRAPHS, notes


class Graph:
    """Repeats the recorded kernels on the recorded tensors, so whatever the host did in the capture stays frozen."""

    capturing = None
    """The graph that is being captured."""

    def capture_begin(self, *_pool, **_settings):
        Graph.capturing = self
        self.calls = []
        self.overwritten = []

    def record(self, call, written):
        self.overwritten += [(on_host(tensor), on_host(tensor).clone()) for tensor in written]
        result = call()
        self.calls.append((call, [] if written else tensors_in(result)))
        return result

    def capture_end(self):
        """A true capture runs nothing, so what this one has written is undone."""
        Graph.capturing = None
        while self.overwritten:
            memory, values = self.overwritten.pop()
            memory.copy_(values)

    @torch.no_grad()
    def replay(self):
        notes[CUDA_GRAPHS]["replays"] += 1
        with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
            for call, results in self.calls:
                for result, values in zip(results, tensors_in(call()), strict=False):
                    on_host(result).copy_(on_host(values))
