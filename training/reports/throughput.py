"""How fast the steps since the last record ran."""

import resource
import sys
from dataclasses import dataclass

import torch

from training.launch.world import World


@dataclass
class Throughput:
    """Counts this rank's work. The time for evaluation and saving is left out."""

    work: int = 0
    """Tokens or samples."""
    flops: float = 0.0
    seconds: float = 0.0
    seconds_waited: float = 0.0
    """This is the wait for batches, which is part of `seconds` too."""

    def metrics(self, world: World, unit: str, peak_flops: float | None) -> dict[str, float]:
        """Combines all ranks. `peak_flops` is that of one device."""
        totals = world.sum({"work": self.work, "flops": self.flops, "peak_flops": peak_flops or 0.0})
        memory, data_wait = world.max([peak_memory_bytes(world.device), self.seconds_waited / self.seconds])
        metrics = {f"{unit}_per_second": totals["work"] / self.seconds}
        if totals["flops"] and totals["peak_flops"]:
            metrics["mfu"] = totals["flops"] / self.seconds / totals["peak_flops"]
        return {**metrics, "peak_memory_mb": memory / 2**20, "data_wait": data_wait}


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 2**10
