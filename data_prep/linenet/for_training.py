"""All that a LineNet training script needs of the data. It is apart from `__init__`, since it loads `datasets`."""

from functools import partial
from pathlib import Path
from typing import Any

from data_prep.linenet.collator import Augmentation, PaddingCollator
from data_prep.linenet.prepare import DataSettings, prepare
from data_prep.linenet.preview import show_image
from data_prep.linenet.sample import sample_folder
from data_prep.linenet.wireframe_config import translate_wireframe_config
from data_prep.pictures.label_units import Units
from modeling.linenet.config import LineNetConfig

__all__ = ["Augmentation", "PaddingCollator", "Units", "prepare_images", "show_image", "translate_wireframe_config"]


def prepare_images(options: Any, config: LineNetConfig) -> Path:
    """Checks and caches the labelled images that a script's options name."""
    sample = partial(sample_folder, options.cache_dir)
    settings = DataSettings.from_options(
        options, sample, image_size=config.image_size, segment_units=options.segment_units
    )
    return prepare(settings, options.cache_dir, options.preprocessing_num_workers)
