"""The stored models that one run has opened: which revisions it keeps to, and which content it depends on."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from weakref import WeakKeyDictionary

from modeling.llm.source import ModelSource
from training.run import Run
from trainyard import atomic_files, run_folder
from trainyard.errors import UserError

logger = logging.getLogger(__name__)
Loading = Literal["whole", "deferred", "skeleton"]
REVISIONS = "model_revisions"  # in the run's record: by option, then by hub id


@dataclass
class RunModels:
    sources: dict[str, ModelSource] = field(default_factory=dict)
    """The keys are the options that name them."""
    code_fingerprints: dict[str, str] = field(default_factory=dict)
    """Of the user's functions that the result depends on as it does on a frozen model, by option."""
    start_is_reference: bool = False
    image_batch: Callable[[], dict[str, Any]] | None = None
    """Makes a small batch with an image, on which each model is probed, if the data has images."""
    loading: Loading = "whole"
    """How `load` makes a model. Only a task that gives the engine a `stored_weight` may have them deferred."""

    @contextmanager
    def loaded_as(self, loading: Loading) -> Iterator[None]:
        self.loading = loading
        try:
            yield
        finally:
            self.loading = "whole"


_models_of_run: WeakKeyDictionary[Run[Any], RunModels] = WeakKeyDictionary()


def models_of(run: Run[Any]) -> RunModels:
    return _models_of_run.setdefault(run, RunModels())


def open_pinned(run: Run[Any], option: str, name: str) -> ModelSource:
    """Opens a model on every rank. One from the hub stays at the revision that the run has trained on."""
    trusted = run.options.trust_remote_code
    opened_on_main: list[ModelSource] = []

    def open_first() -> dict[str, str]:
        opened_on_main.append(ModelSource.open(name, trusted, _pinned_revisions(run).get(option)))
        return opened_on_main[0].revisions

    with _named_by(option):
        revisions = run.prepare(open_first)
        source = opened_on_main[0] if opened_on_main else ModelSource.open(name, trusted, revisions)
    _refuse_own_final(run, option, source)
    if revisions:
        recorded = run.folder.record.get(REVISIONS, {})
        run.folder.update_record(**{REVISIONS: {**recorded, option: {**recorded.get(option, {}), **revisions}}})
        for hub_id, revision in revisions.items():
            logger.info("--%s: %s is at revision %s", option, hub_id, revision)
    return source


def _pinned_revisions(run: Run[Any]) -> dict[str, dict[str, str]]:
    options = run.options
    if options.eval_only:
        return {}
    folder = Path(options.output_dir)  # not `run.path`, which is a subfolder when a trained run is prepared again
    if not run_folder.holds_training(folder):
        if not options.resume_from_checkpoint:
            return {}
        folder = Path(options.resume_from_checkpoint).parent
    return atomic_files.read_object(folder / run_folder.RECORD).get(REVISIONS, {})


def _refuse_own_final(run: Run[Any], option: str, source: ModelSource) -> None:
    """A run without stored fingerprints could not tell it from the model that it began with."""
    final = (run.path / run_folder.FINAL).resolve()
    for name in (source.adapter, source.base_name):
        if name and Path(name).expanduser().resolve().is_relative_to(final):
            raise UserError(
                f"--{option} reads {name}, which this run made and would overwrite. "
                "To train from it, choose another --output_dir"
            )


def fetch_all_weights(run: Run[Any]) -> None:
    """Afterwards the run needs no network. A stop request ends the download."""
    for option, source in models_of(run).sources.items():
        if source.base_name:
            with _named_by(option):
                run.prepare(source.fetch_weights)


def frozen_fingerprints(run: Run[Any], start_has_frozen_parts: bool) -> dict[str, str]:
    """Identifies, by option, each model whose weights a resumed run takes from their files and not its checkpoint."""
    models = models_of(run)
    frozen = {option: source for option, source in models.sources.items() if source.base_name}
    if not (start_has_frozen_parts or models.start_is_reference):
        frozen.pop("model", None)
    return run.prepare(
        lambda: {option: source.fingerprint for option, source in frozen.items()} | models.code_fingerprints
    )


@contextmanager
def _named_by(option: str) -> Iterator[None]:
    """A `ModelSource` speaks of `--model`, whichever option it came from."""
    try:
        yield
    except UserError as error:
        raise UserError(str(error).replace("--model", f"--{option}", 1)) from None
