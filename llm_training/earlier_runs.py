"""What only the runs of earlier releases need, so that they resume on their own examples, and export."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from data_prep.llm.chat.template import VERSION, ChatTemplate, read_system
from data_prep.prepared import train_fingerprint
from llm_training.options import LanguageModelOptions
from training.run import Run
from trainyard import atomic_files, data_rules, run_folder
from trainyard.errors import DataError
from trainyard.fingerprints import resumed_data

logger = logging.getLogger(__name__)
_STREAMS_KEY = "streams_hub_rows"


def default_max_length(context: int, room: int) -> int:
    """Their rows had at most 4096 tokens, whatever the model's context."""
    return max(4, min(context - room, 4096)) if context else 4096


def template_without_kit(run: Path, options: LanguageModelOptions, tokenizer: Any) -> ChatTemplate | None:
    """A run of the first release has no export kit, so its chat template is made again."""
    has_conversations = atomic_files.read_object(run / run_folder.DATA_REPORT).get("has_conversations", True)
    template = ChatTemplate(tokenizer, options.template, read_system(options.system), version=1)
    return template if has_conversations else None


def prepared_as_the_run_began(prepared_with: Callable[[int], Path]) -> Path:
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


def draws_from_first_rows(run: Run[Any]) -> bool:
    """Whether the run began with the release whose `#N` drew from the start of a hub data set. Its run.json says so."""
    if not data_rules.is_earlier_run():
        return False
    record = run.folder.record
    if run.options.resume_from_checkpoint and not run_folder.holds_training(run.path):
        other_run = Path(run.options.resume_from_checkpoint).parent
        record = atomic_files.read_object(other_run / run_folder.RECORD)
    streams = bool(record.get(_STREAMS_KEY))
    run.folder.update_record(**{_STREAMS_KEY: streams})
    return streams
