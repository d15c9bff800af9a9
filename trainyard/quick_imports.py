"""A script imports this first. torch and transformers make millions of objects as they load, and hardly any garbage.

Searching them for some, over and over, would take a seventh of the time to the first step.
"""

import gc

_USUAL = gc.get_threshold()
gc.set_threshold(100_000)


def finish() -> None:
    gc.freeze()
    gc.set_threshold(*_USUAL)  # garbage that holds tensors must not wait
