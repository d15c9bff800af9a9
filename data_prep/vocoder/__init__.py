"""Recordings and their pitch, for the vocoder."""

from data_prep.vocoder.collator import CropCollator
from data_prep.vocoder.prepare import show_pitch
from data_prep.vocoder.speech_data import AudioOptions, prepare_audio

__all__ = ["AudioOptions", "CropCollator", "prepare_audio", "show_pitch"]
