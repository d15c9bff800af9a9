"""From the options of a run to ERNIE-SAT's prepared utterances."""

import logging
from dataclasses import dataclass
from typing import Any

from data_prep.ernie_sat.drawing import draw_alignment
from data_prep.ernie_sat.masking import log_mel_of
from data_prep.ernie_sat.prepare import SAMPLE, DataSettings, prepare
from data_prep.prepared import PreparedData
from data_prep.speech.options import SpeechOptions, data_option
from modeling.ernie_sat.config import Features
from modeling.ernie_sat.folder import ErnieSatFolder
from modeling.ernie_sat.phones import new_phone_list
from modeling.ernie_sat.statistics import Statistics
from training.run import Run

logger = logging.getLogger(__name__)


@dataclass
class AlignmentOptions(SpeechOptions):
    """The options of every run, and those that say how recordings get their phones."""

    alignments: list[str] = data_option(
        [], "TextGrid folders or durations.txt, if elsewhere", is_path=True, sets_course=False
    )
    lexicon: list[str] = data_option([], "More words for aligning plain transcripts", is_path=True, sets_course=False)
    cut_sil: bool = data_option(True, "Remove the silence at both ends of each utterance")
    max_seconds: float = data_option(30.0, "Leave out longer recordings", at_least=0, at_most=600)


def prepare_alignments(run: Run[Any], source: ErnieSatFolder) -> PreparedData:
    """Rows of `log_mel`, `phones`, and the `durations` of those in frames."""
    options: AlignmentOptions = run.options
    settings = DataSettings.from_options(
        options,
        lambda: SAMPLE,
        columns=options.columns,
        audio_dir=options.audio_dir,
        features=source.config.features,
        alignments=options.alignments,
        lexicon=options.lexicon,
        cut_sil=options.cut_sil,
        max_seconds=options.max_seconds,
        known_phones=source.phones,
    )
    workers = options.preprocessing_num_workers
    return PreparedData.open(run.prepare(lambda: prepare(settings, options.cache_dir, workers)))


def fit_to_data(source: ErnieSatFolder, data: PreparedData, trains: bool) -> None:
    """Gives the model what it lacks of the data's phones, their mean durations, and the statistics of the mel."""
    measured = Statistics.load(data.folder, source.config.features.n_mels)
    if source.statistics.mel is None:
        if source.weights_file:
            logger.warning("--model has no speech_stats.npy, so the mel is standardised by this data's own statistics")
        source.statistics.mel = measured.mel
    if not source.weights_file:
        source.phones = new_phone_list(measured.durations)
    elif trains:
        added = source.add_phones(list(measured.durations))
        if added:
            logger.warning("The model gets %d new, untrained phone(s): %s", len(added), " ".join(added))
    source.statistics.durations.update(measured.durations)


def show_alignment(row: dict[str, Any], features: Features) -> dict[str, Any]:
    """The picture shows whether the phones lie on their sounds. Where the alignment has no words, they are the text."""
    return {
        "text": row.get("text") or " ".join(row["phones"]),
        "seconds": round(sum(row["durations"]) / features.frames_per_second, 3),
        "labels": row["phones"],
        "image": draw_alignment(log_mel_of(row), row["phones"], row["durations"]),
    }
