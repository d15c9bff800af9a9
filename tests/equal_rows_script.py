"""The toy on 600 copies of one point. Adding their equal gradients in bf16 would stall at 256 of them."""

import numpy as np

from tests import toy_script
from training.run import run_script
from training.task import Split


def equal_rows(count, seed):
    count = 600 if count == 13 else 1
    return Split([{"points": np.ones((1, 5))}] * count, np.ones(count, int), "equal")


if __name__ == "__main__":
    toy_script.make_split = equal_rows
    toy_script.LOSS_WEIGHTS = {"value_loss": 1.0}
    run_script(toy_script.Options, toy_script.main, __doc__)
