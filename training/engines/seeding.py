"""Seeds torch from the position in the run, so that no checkpoint needs to hold a random state."""

import numpy as np
import torch


def seed_torch(*key: int) -> None:
    """The same key gives the same dropout and the same samples. Keys that differ at all give unrelated ones."""
    seed = np.random.SeedSequence(key).generate_state(1, np.uint64)[0]
    torch.manual_seed(int(seed))
