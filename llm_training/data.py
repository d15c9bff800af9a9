"""From the options to prepared token rows."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from data_prep.llm.chat.template import VERSION, ChatTemplate, LossScale, read_system
from data_prep.llm.columns import IGNORED, Purpose, parse_renames
from data_prep.llm.encoding import Encoding
from data_prep.llm.image_processor import ImageProcessor
from data_prep.llm.prepare import PROMPT_SAMPLE, SAMPLE, DataSettings, prepare
from data_prep.llm.summary import log_report, show_example
from data_prep.prepared import PreparedData, train_fingerprint
from llm_training.options import LanguageModelOptions
from llm_training.row_limits import check_few_rows_are_cut, document_window, max_length
from llm_training.run_models import models_of
from modeling.llm.source import ModelSource
from training.run import Run
from training.task import Split
from trainyard import atomic_files, data_rules, run_folder
from trainyard.errors import DataError, UserError
from trainyard.fingerprints import resumed_data

logger = logging.getLogger(__name__)
_STREAMS_KEY = "streams_hub_rows"


@dataclass
class TextData:
    train: Split | None
    eval: Split | None
    report: dict[str, Any]
    template: ChatTemplate | None
    """None if there was no conversation to render."""
    tokenizer: Any = None
    images: ImageProcessor | None = None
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
    row_limit = max_length(run, source, room)
    settings = DataSettings.from_options(
        options,
        (lambda: sample) if may_use_sample else None,
        renames=renames,
        text_rows=options.txt_rows,
        keeps_doubtful_rows=options.keep_doubtful_rows,
        encoding=Encoding(
            purpose,
            row_limit,
            options.truncation_strategy,
            loss_scale,
            source.setting("vocab_size"),
            window=document_window(options, row_limit),
            trains_empty_thought=options.train_empty_thought,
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
            draws_from_first_rows=_draws_from_first_rows(run),
            images=images,
            image_dir=options.image_dir,
            max_samples=options.max_samples,
        )

    data = PreparedData.open(run.prepare(lambda: _prepared_as_the_run_began(run, prepared_with)))
    run.prepare(lambda: check_few_rows_are_cut(data.report, options))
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
    if not data_rules.is_earlier_run():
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


def _draws_from_first_rows(run: Run[Any]) -> bool:
    """Whether the run began with the release whose `#N` drew from the start of a hub data set. Its run.json says so."""
    if not data_rules.is_earlier_run():
        return False
    record = run.folder.record
    if run.options.resume_from_checkpoint and not run_folder.holds_training(run.path):
        other_run = Path(run.options.resume_from_checkpoint).parent
        record = atomic_files.read_object(other_run / run_folder.RECORD)
    draws_from_first_rows = bool(record.get(_STREAMS_KEY))
    run.folder.update_record(**{_STREAMS_KEY: draws_from_first_rows})
    return draws_from_first_rows
