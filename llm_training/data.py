"""From the options to prepared token rows."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from data_prep.llm.columns import Purpose, parse_renames
from data_prep.llm.encoding import Encoding
from data_prep.llm.prepare import PROMPT_SAMPLE, SAMPLE, DataSettings, prepare
from data_prep.llm.summary import log_data
from data_prep.prepared import PreparedData
from llm_training.options import LanguageModelOptions
from modeling.llm.source import ModelSource
from modeling.llm.template import VERSION, ChatTemplate, LossScale, read_system
from training.checkpoint import MANIFEST
from training.run import Run
from training.task import Split
from trainyard import durable, run_folder
from trainyard.errors import DataError, UserError

logger = logging.getLogger(__name__)
DEFAULT_MAX_LENGTH = 4096


@dataclass
class TextData:
    train: Split | None
    eval: Split | None
    report: dict[str, Any]
    template: ChatTemplate | None
    """None if there was no conversation to render."""


def load_data(
    run: Run[Any],
    source: ModelSource,
    purpose: Purpose,
    loss_scale: LossScale = "default",
    room: int = 0,
    **script_settings: Any,
) -> TextData:
    """Prepares on rank 0, and shows the result. `room` is for the tokens that will follow a row."""
    options: LanguageModelOptions = run.options
    template_of = partial(ChatTemplate, source.tokenizer, options.template, read_system(options.system))
    template = template_of(VERSION)
    sample = PROMPT_SAMPLE if purpose == "prompts" else SAMPLE
    settings = DataSettings.from_options(
        options,
        None if script_settings.get("model_name") else lambda: sample,
        renames=parse_renames(options.columns, purpose),
        text_rows=options.txt_rows,
        encoding=Encoding(
            purpose,
            max_length(options, source, room),
            options.truncation_strategy,
            loss_scale,
            source.setting("vocab_size"),
        ),
        **script_settings,
    )

    def prepared_with(version: int) -> Path:
        rules = template if version == template.version else template_of(version)
        return prepare(settings, source.tokenizer, rules, options.cache_dir, options.preprocessing_num_workers)

    data = PreparedData.open(run.prepare(lambda: _prepared_as_the_run_began(run, prepared_with)))
    has_conversations = data.report["has_conversations"]
    if run.world.is_main:
        if has_conversations:
            logger.info("Chat template: %s. Answers end with %s", template.name, template.end_token)
        log_data(data.report, next(split.rows[0] for split in (data.train, data.eval) if split), source.tokenizer)
    return TextData(Split.of(data.train), Split.of(data.eval), data.report, template if has_conversations else None)


def _prepared_as_the_run_began(run: Run[Any], prepared_with: Callable[[int], Path]) -> Path:
    """The first release encoded some chat templates otherwise. A run that it began goes on with the same examples."""
    stored = _stored_fingerprints(run)
    if not stored:
        return prepared_with(VERSION)
    try:
        current = prepared_with(VERSION)
    except DataError:
        earlier = _first_version_if_stored(prepared_with, stored)
        if earlier is None:
            raise
        return earlier
    if _fingerprint(current) in stored:
        return current
    return _first_version_if_stored(prepared_with, stored) or current


def _first_version_if_stored(prepared_with: Callable[[int], Path], stored: set[str]) -> Path | None:
    try:
        folder = prepared_with(1)
    except DataError:
        return None
    if _fingerprint(folder) not in stored:
        return None
    logger.warning(
        "This run began with an earlier release, which encoded some of these conversations wrongly. "
        "It goes on with the same examples; a run in a new --output_dir gets the corrected ones"
    )
    return folder


def _stored_fingerprints(run: Run[Any]) -> set[str]:
    """Of the training data of whatever this launch may go on from."""
    if run.options.eval_only:
        return set()
    own = Path(run.options.output_dir)
    checkpoints = [run_folder.checkpoint_path(own, step) for step in run_folder.checkpoint_steps(own)]
    if run.options.resume_from_checkpoint:
        checkpoints.append(Path(run.options.resume_from_checkpoint))
    courses = [durable.read_object(checkpoint / MANIFEST).get("course") for checkpoint in checkpoints]
    courses.append(run.folder.finished)
    return {course["train_data"] for course in courses if isinstance(course, dict) and "train_data" in course}


def _fingerprint(folder: Path) -> str | None:
    train = PreparedData.open(folder).train
    return train.fingerprint if train else None


def max_length(options: LanguageModelOptions, source: ModelSource, room: int = 0) -> int:
    context = source.setting("max_position_embeddings")
    if not context or context < 0:
        return options.max_length or DEFAULT_MAX_LENGTH
    length = options.max_length or max(4, min(context - room, DEFAULT_MAX_LENGTH))
    if length + room > context:
        wanted = f"--max_length {length}" + (f" with --max_completion_length {room}" if room else "")
        if not source.setting("rope_parameters"):
            raise UserError(f"{wanted} is more than the model's {context} positions")
        logger.info("%s goes beyond the model's context of %d", wanted, context)
    return length
