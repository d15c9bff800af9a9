"""The pitch (F0) that the vocoder's predictor learns, as WORLD's Harvest finds it."""

import importlib.machinery
import importlib.util
from functools import cache
from types import ModuleType

import numpy as np

from trainyard.errors import UserError

_LEAST_VOICED_FRAMES = 5


@cache
def load_world() -> ModuleType:
    """The compiled module alone. pyworld's `__init__` imports `pkg_resources`, which setuptools no longer has."""
    package = importlib.util.find_spec("pyworld")
    spec = package and importlib.machinery.PathFinder.find_spec("pyworld.pyworld", package.submodule_search_locations)
    if not (spec and spec.loader):
        raise UserError("the vocoder's pitch targets need pyworld (the `vocoder` extra): pip install pyworld")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def track_pitch(samples: np.ndarray, sample_rate: int, step_samples: float) -> np.ndarray:
    """In Hz at every step from sample 0 on, and 0 where the speech is unvoiced."""
    world = load_world()
    samples = samples.astype(np.float64)
    step_milliseconds = 1000 * step_samples / sample_rate
    rough, times = world.harvest(samples, sample_rate, frame_period=step_milliseconds)
    if np.count_nonzero(rough) < _LEAST_VOICED_FRAMES:
        rough, times = world.dio(samples, sample_rate, frame_period=step_milliseconds)
    return world.stonemask(samples, rough, times, sample_rate)


def pitch_of_frames(samples: np.ndarray, sample_rate: int, hop: int) -> np.ndarray:
    """[samples // hop], measured at the middle of each frame.

    Averaging the values at its two edges would invent a low pitch wherever the voice begins or ends.
    """
    frames = len(samples) // hop
    return track_pitch(samples, sample_rate, hop / 2)[1::2][:frames].astype(np.float32)
