"""From the options to prepared token rows."""

import logging
from dataclasses import dataclass
from typing import Any

from data_prep.llm.columns import Purpose, parse_renames
from data_prep.llm.encoding import Encoding
from data_prep.llm.prepare import PROMPT_SAMPLE, SAMPLE, DataSettings, prepare
from data_prep.llm.summary import log_data
from data_prep.prepared import PreparedData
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
    workers = options.preprocessing_num_workers
    data = PreparedData.open(
        run.prepare(lambda: prepare(settings, source.tokenizer, template, options.cache_dir, workers))
    )
    has_conversations = data.report["has_conversations"]
    if run.world.is_main:
        if has_conversations:
            logger.info("Chat template: %s. Answers end with %s", template.name, template.end_token)
        log_data(data.report, next(split.rows[0] for split in (data.train, data.eval) if split), source.tokenizer)
    return TextData(Split.of(data.train), Split.of(data.eval), data.report, template if has_conversations else None)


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
