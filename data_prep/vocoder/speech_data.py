"""From the options of a run to the vocoder's prepared recordings."""

from dataclasses import dataclass
from typing import Any

from data_prep.cosyvoice.prepare import SAMPLE
from data_prep.prepared import PreparedData
from data_prep.speech.options import SpeechOptions, filter_option
from data_prep.vocoder.prepare import DataSettings, prepare
from modeling.hift.config import HiftConfig
from training.run import Run


@dataclass
class AudioOptions(SpeechOptions):
    """The options of every run, and those that choose the recordings."""

    max_seconds: float = filter_option(DataSettings.max_seconds, "Leave out longer clips")
    min_sample_rate: int = filter_option(DataSettings.min_sample_rate, "Leave out audio at a lower rate")


def prepare_audio(run: Run[Any], config: HiftConfig) -> PreparedData:
    """Rows of `samples` at the vocoder's rate, and their `f0`."""
    options: AudioOptions = run.options
    settings = DataSettings.from_options(
        options,
        lambda: SAMPLE,
        columns=options.columns,
        audio_dir=options.audio_dir,
        sample_rate=config.sampling_rate,
        hop=config.samples_per_frame,
        max_seconds=options.max_seconds,
        min_sample_rate=options.min_sample_rate,
    )
    workers = options.preprocessing_num_workers
    return PreparedData.open(run.prepare(lambda: prepare(settings, options.cache_dir, workers)))
