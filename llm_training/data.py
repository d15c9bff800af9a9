"""From the options to prepared token rows."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from data_prep.llm.columns import IGNORED, Purpose, parse_renames
from data_prep.llm.encoding import Encoding
from data_prep.llm.image_processor import ImageProcessor
from data_prep.llm.prepare import PROMPT_SAMPLE, SAMPLE, DataSettings, prepare
from data_prep.llm.summary import log_report, show_example
from data_prep.prepared import PreparedData, train_fingerprint
from llm_training.options import LanguageModelOptions
from llm_training.run_models import models_of
from modeling.llm.source import ModelSource
from modeling.llm.template import VERSION, ChatTemplate, LossScale, read_system
from training.run import Run
from training.task import Split
from trainyard import durable, run_folder
from trainyard.errors import DataError, UserError
from trainyard.fingerprints import resumed_data

logger = logging.getLogger(__name__)
DEFAULT_MAX_LENGTH = 4096
_STREAMS_KEY = "streams_hub_rows"


@dataclass
class TextData:
    train: Split | None
    eval: Split | None
    report: dict[str, Any]
    template: ChatTemplate | None
    """None if there was no conversation to render."""
    tokenizer: Any = field(default=None, kw_only=True)
    images: ImageProcessor | None = field(default=None, kw_only=True)
    """None unless some row has an image."""

    def show_example(self, row: dict[str, Any]) -> dict[str, Any]:
        """For `Task.show_example`."""
        return show_example(row, self.tokenizer)


def load_data(
    run: Run[Any],
    source: ModelSource,
    purpose: Purpose,
    loss_scale: LossScale = "default",
    room: int = 0,
    **script_settings: Any,
) -> TextData:
    """Prepares the data, and logs its report. `room` is for the tokens that will follow a row."""
    options: LanguageModelOptions = run.options
    template_of = partial(ChatTemplate, source.tokenizer, options.template, read_system(options.system))
    template = template_of(VERSION)
    sample = PROMPT_SAMPLE if purpose == "prompts" else SAMPLE
    renames = parse_renames(options.columns, purpose)
    may_use_sample = not script_settings.get("model_name")  # Self-cognition rows need no other data.
    if purpose == "text" and may_use_sample and not (options.train_data or options.eval_data):
        renames.setdefault("rejected_response", IGNORED)  # The sample has it for the preference methods.
    settings = DataSettings.from_options(
        options,
        (lambda: sample) if may_use_sample else None,
        renames=renames,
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

    # Reward models and rollouts get no images.
    images = None if purpose == "prompts" else ImageProcessor.of(source, template, options.image_processor_settings)

    def prepared_with(version: int) -> Path:
        rules = template if version == template.version else template_of(version)
        return prepare(
            settings,
            source.tokenizer,
            rules,
            options.cache_dir,
            options.preprocessing_num_workers,
            whole_hub_splits=_draws_from_whole_hub_splits(run),
            images=images,
            image_dir=options.image_dir,
            max_samples=options.max_samples,
        )

    data = PreparedData.open(run.prepare(lambda: _prepared_as_the_run_began(run, prepared_with)))
    has_conversations = data.report["has_conversations"]
    if data.report.get("has_images"):
        _prepare_models_for_images(run, source)
    else:
        images = None
        for name in sorted(options.options_in("images")):
            if not options.is_default(name):
                logger.warning("--%s does nothing, since no row has an image", name)
    if run.world.is_main:
        if has_conversations:
            logger.info("Chat template: %s. Answers end with %s", template.name, template.end_token)
        log_report(data.report)
    return TextData(
        Split.of(data.train),
        Split.of(data.eval),
        data.report,
        template if has_conversations else None,
        tokenizer=source.tokenizer,
        images=images,
    )


def _prepare_models_for_images(run: Run[Any], policy: ModelSource) -> None:
    """Only the data shows whether the models need their vision towers."""
    policy.sees_images = True
    for option, source in models_of(run).sources.items():
        if not source.takes_images:
            raise UserError(f"the rows have images, and --{option} takes none")
        source.sees_images = True


def _prepared_as_the_run_began(run: Run[Any], prepared_with: Callable[[int], Path]) -> Path:
    """The first release encoded some chat templates otherwise. A run that it began goes on with the same examples."""
    stored = resumed_data.get()
    if not stored:
        return prepared_with(VERSION)
    try:
        current = prepared_with(VERSION)
    except DataError:
        earlier = _first_version_if_stored(prepared_with, stored)
        if earlier is None:
            raise
        return earlier
    if train_fingerprint(current) in stored:
        return current
    return _first_version_if_stored(prepared_with, stored) or current


def _first_version_if_stored(prepared_with: Callable[[int], Path], stored: frozenset[str]) -> Path | None:
    try:
        folder = prepared_with(1)
    except DataError:
        return None
    if train_fingerprint(folder) not in stored:
        return None
    logger.warning(
        "This run began with an earlier release, which encoded some of these conversations wrongly. "
        "It goes on with the same examples; a run in a new --output_dir gets the corrected ones"
    )
    return folder


def _draws_from_whole_hub_splits(run: Run[Any]) -> bool:
    """Whether the run began with the first release, whose `#N` drew from all rows. Newer runs say so in run.json."""
    record = run.folder.record
    if run.options.resume_from_checkpoint and not run_folder.holds_training(run.path):
        other_run = Path(run.options.resume_from_checkpoint).parent
        record = durable.read_object(other_run / run_folder.RECORD)
    is_older_run = bool(resumed_data.get()) and not record.get(_STREAMS_KEY)
    run.folder.update_record(**{_STREAMS_KEY: not is_older_run})
    return is_older_run


def max_length(options: LanguageModelOptions, source: ModelSource, room: int = 0) -> int:
    context = source.setting("max_position_embeddings")
    if not context or context < 0:
        return options.max_length or DEFAULT_MAX_LENGTH
    length = options.max_length or max(4, min(context - room, DEFAULT_MAX_LENGTH))
    if length + room > context:
        wanted = f"--max_length {length}"
        if room:
            wanted += f" with --max_completion_length {room}"
        if not source.setting("rope_parameters"):
            raise UserError(f"{wanted} is more than the model's {context} positions")
        logger.info("%s goes beyond the model's context of %d. --rope_scaling would stretch that", wanted, context)
    return length
