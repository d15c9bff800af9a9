"""All that a GraphDoc training script needs of the data. It is apart from `__init__`, since it loads `datasets`."""

import itertools
import logging
from functools import partial
from pathlib import Path
from typing import Any

from data_prep.graphdoc.collator import Augmentation, Collator
from data_prep.graphdoc.prepare import DataSettings, prepare
from data_prep.graphdoc.preview import show_page
from data_prep.graphdoc.sample import sample_folder
from data_prep.pictures.label_units import Units
from data_prep.prepared import PreparedData
from modeling.graphdoc.config import REGION_TASKS, GraphDocConfig

__all__ = ["Augmentation", "Collator", "Units", "log_classes", "prepare_pages", "show_page"]
logger = logging.getLogger(__name__)


def prepare_pages(options: Any, config: GraphDocConfig, task: str) -> Path:
    """Checks and caches the pages that a script's options name, with the labels that the task needs."""
    if task in REGION_TASKS:
        classes_of = "regions"
    elif task == "classify" or options.dtc_weight:
        classes_of = "pages"
    else:
        classes_of = None
    settings = DataSettings.from_options(
        options,
        partial(sample_folder, options.cache_dir),
        sentence_encoders=config.sentence_encoders,
        classes_of=classes_of,
        image_size=config.image_size if config.backbone else None,
        ocr_language=options.ocr_language,
        box_units=options.box_units,
        pdf_dpi=options.pdf_dpi,
        with_links=task == "link",
    )
    return prepare(settings, options.cache_dir, options.preprocessing_num_workers)


def log_classes(classes: list[str], are_new: bool, data: PreparedData) -> None:
    """Lists the model's classes, and warns of those that only the evaluation data has."""
    if classes:
        logger.info("%s classes: %s", "New" if are_new else "The model's", ", ".join(classes))
    if data.eval:
        eval_classes = set(itertools.chain.from_iterable(data.eval.rows["classes"]))
        unknown = sorted(eval_classes - set(classes))
        if unknown:
            logger.warning("These classes are only in the evaluation data, and count as missed: %s", ", ".join(unknown))
