"""From the options to prepared token rows."""

import logging
from dataclasses import dataclass
from typing import Any

from data_prep.llm.columns import Purpose, parse_renames
from data_prep.llm.encoding import Encoding
from data_prep.llm.prepare import PROMPT_SAMPLE, SAMPLE, DataSettings, prepare
from data_prep.llm.summary import log_data
from data_prep.prepared import SPLITS, open_split, read_report
from modeling.llm.source import ModelSource
from modeling.llm.template import ChatTemplate, LossScale, read_system
from scripts.llm.options import LanguageModelOptions
from training.run import Run
from training.task import Split
from trainyard.errors import UserError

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
    template = ChatTemplate(source.tokenizer, options.template, read_system(options.system))
    evaluates_given_data = options.eval_only and options.eval_data
    settings = DataSettings(
        train_data=[] if evaluates_given_data else options.train_data,
        eval_data=options.eval_data,
        eval_ratio=options.eval_ratio,
        seed=options.seed,
        skip_bad_rows=options.on_bad_rows == "skip",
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
    if not (settings.train_data or settings.model_name or evaluates_given_data):
        logger.info("There is no --train_data, so this run uses the built-in sample")
        settings.train_data = [str(PROMPT_SAMPLE if purpose == "prompts" else SAMPLE)]
    workers = options.preprocessing_num_workers
    folder = run.prepare(lambda: prepare(settings, source.tokenizer, template, options.cache_dir, workers))
    splits, report = [open_split(folder, name) for name in SPLITS], read_report(folder)
    if run.world.is_main:
        logger.info("Prepared data is in %s", folder)
        if report["has_conversations"]:
            logger.info("Chat template: %s. Answers end with %s", template.name, template.end_token)
        log_data(report, next(split.rows[0] for split in splits if split), source.tokenizer)
    train, evaluation = (Split.of(split) for split in splits)
    return TextData(train, evaluation, report, template if report["has_conversations"] else None)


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
