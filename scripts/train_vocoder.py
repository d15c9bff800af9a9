"""Trains the HiFT vocoder, which turns a mel spectrogram into audio, for a CosyVoice or an ERNIE-SAT model.

accelerate launch scripts/train_vocoder.py        # a small vocoder on the built-in sample
accelerate launch scripts/train_vocoder.py --model outputs/train_cosyvoice_flow/final --train_data my_corpus
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import trainyard.quick_imports

import numpy as np
import torch
from torch import nn

from data_prep.cosyvoice.prepare import SAMPLE
from data_prep.prepared import PreparedData, PreparedSplit
from data_prep.vocoder.collator import CropCollator
from data_prep.vocoder.prepare import DataSettings, prepare, samples_of, show_example
from exporting.on_demand import as_starting_model
from inference.vocoding import vocode
from modeling import exported
from modeling.cosyvoice import folder as cosyvoice
from modeling.cosyvoice.parts import Parts
from modeling.ernie_sat import folder as ernie_sat
from modeling.hift import files, losses
from modeling.hift.config import HiftConfig
from modeling.hift.discriminators import FULL_CHANNELS, Discriminators
from modeling.hift.generator import Hift
from modeling.hift.source import source_noise
from modeling.model_source import find_model, may_hold
from modeling.recomputing import blocks_of, set_recomputing
from training.command_line import option
from training.options import TrainingOptions
from training.run import Run, run_script
from training.task import Audio, Batch, MicroBatch, Split, Sums, Task, Weights
from training.train import train
from training.trainer import Trainer
from trainyard.errors import UserError

logger = logging.getLogger(__name__)
_vocoder = partial(option, group="the vocoder")
_data = partial(option, group="model and data")
_filter = partial(option, group="filters", at_least=0)
SMALL_CHANNELS = 64
PREVIEW_SECONDS = 10
LOSS_WEIGHTS = {
    "mel_loss": 45.0,
    "f0_loss": 1.0,
    "adversarial_loss": 1.0,
    "feature_loss": 2.0,
    "generator_tpr_loss": 1.0,
    "discriminator_loss": 1.0,
    "discriminator_tpr_loss": 1.0,
}
DEMO = {"max_steps": 300, "global_batch_size": 4, "crop_seconds": 0.4, "mel_only_steps": 300, "eval_steps": 100}


@dataclass
class Options(TrainingOptions):
    from_scratch: bool = _vocoder(False, "Start from random weights, although --model has a vocoder")
    base_channels: int | None = _vocoder(
        None, "Width of a new vocoder (default: that of --model's settings, else 64; the published is 512)", at_least=8
    )
    discriminator_channels: int | None = _vocoder(
        None, "Width of the discriminators (default: a sixteenth of the vocoder's, as published)", at_least=1
    )
    mel_only_steps: int = _vocoder(0, "Steps without the discriminators, at the start; these are quick", at_least=0)
    discriminator_warmup_steps: int = _vocoder(
        0, "Steps after those, in which the discriminators learn but do not judge yet", at_least=0
    )
    crop_seconds: float = _vocoder(1.04, "Length of the piece that is cut from each clip", at_least=0.1, at_most=30)

    max_seconds: float = _filter(DataSettings.max_seconds, "Leave out longer clips")
    min_sample_rate: int = _filter(DataSettings.min_sample_rate, "Leave out audio at a lower rate")
    columns: list[str] = _data(
        [], "What a table's columns hold, such as words=text or 2=text; NAME=_ ignores one", sets_course=False
    )
    audio_dir: str | None = _data(None, "Where a table's recordings are, if elsewhere", is_path=True, sets_course=False)

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        shared = {"max_grad_norm": 5.0, "metric_for_best_model": "eval_mel_error"}
        if may_hold(given.get("model"), files.WEIGHTS) and not given.get("from_scratch"):
            # The discriminators are never released, and new ones would only mislead a trained generator.
            return {**shared, "learning_rate": 2e-5, "lr_scheduler_type": "constant", "discriminator_warmup_steps": 500}
        new = {**shared, "learning_rate": 2e-3, "adam_beta1": 0.8, "adam_beta2": 0.99, "mel_only_steps": 2000}
        return new if given.get("train_data") else {**new, **DEMO}


@dataclass
class Owner:
    """The model that the vocoder speaks for."""

    config: HiftConfig
    """The shape of its vocoder, or of a small one that fits its mel."""
    folder: Path | None
    """Where its vocoder's weights are, if it has any."""
    log_mel: Callable[[torch.Tensor], torch.Tensor]
    export: Callable[[HiftConfig, Weights, Path], None]


def open_owner(model: str | None) -> Owner:
    small = HiftConfig(base_channels=SMALL_CHANNELS, f0_channels=SMALL_CHANNELS)
    path = find_model(model, [*cosyvoice.MODEL_FILES, *ernie_sat.MODEL_FILES]) if model else None
    if path and ernie_sat.is_ernie_sat(path):
        editor = ernie_sat.ErnieSatFolder.open(path)
        features = editor.config.features
        stored = files.read_settings(editor.vocoder_folder) if editor.vocoder_folder else None
        config = stored or small.for_frames(features.sample_rate, features.hop_length, features.n_mels)
        return Owner(config, editor.vocoder_folder, features.log_mel, editor.export_with_vocoder)
    parts = Parts.open(path) if path else Parts()
    config = parts.vocoder or replace(small, causal=parts.version == 3)
    return Owner(config, parts.path if parts.has_vocoder else None, parts.mel.log_mel, parts.export_with_vocoder)


def shaped_for(options: Options, owner: Owner) -> Owner:
    if options.from_scratch:
        owner = replace(owner, folder=None)
    if options.eval_only and owner.folder is None:
        raise UserError("--eval_only needs a --model that has a vocoder")
    if options.base_channels is None:
        return owner
    if owner.folder:
        raise UserError("--base_channels shapes a new vocoder, and --model has one. Add --from_scratch true")
    config = replace(owner.config, base_channels=options.base_channels, f0_channels=options.base_channels)
    return replace(owner, config=config)


class Gan(nn.Module):
    def __init__(self, generator: Hift, discriminator: Discriminators) -> None:
        super().__init__()
        self.generator = generator
        self.discriminator = discriminator


def build_gan(options: Options, owner: Owner, loads_weights: bool = True) -> Gan:
    config = owner.config
    generator = files.load_vocoder(config, owner.folder) if owner.folder and loads_weights else Hift(config)
    in_proportion = max(1, FULL_CHANNELS * config.base_channels // HiftConfig.base_channels)
    set_recomputing(generator, options.gradient_checkpointing)
    return Gan(generator, Discriminators(options.discriminator_channels or in_proportion))


def generate(model: Gan, batch: Batch, turn: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Audio as [rows, samples], and F0 as [rows, frames]."""
    frames = batch["mel"].shape[1]
    noise = source_noise(model.generator.config, batch["noise_starts"][:, turn], frames, for_training=model.training)
    return model.generator(batch["mel"], noise)


def reconstruction_terms(model: Gan, batch: Batch, audio: torch.Tensor, f0: torch.Tensor) -> Sums:
    """Every term in this script is a sum over rows. The loop divides it by the rows of the whole global batch."""
    scale = model.generator.config.loss_mel
    mel_error = (scale.log_mel(audio) - scale.log_mel(batch["audio"])).abs().mean((1, 2)).sum()
    return {"mel_loss": mel_error, "f0_loss": (f0 - batch["f0"]).abs().mean(1).sum(), "mel_error": mel_error.detach()}


def reconstruction_loss(model: Gan, batch: Batch) -> Sums:
    return reconstruction_terms(model, batch, *generate(model, batch, turn=1))


def generator_loss(model: Gan, batch: Batch) -> Sums:
    audio, f0 = generate(model, batch, turn=1)
    real = model.discriminator(batch["audio"])
    generated = model.discriminator(audio)
    return {
        **reconstruction_terms(model, batch, audio, f0),
        "adversarial_loss": losses.least_squares_loss(generated, target=1).sum(),
        "feature_loss": losses.feature_matching_loss(real, generated).sum(),
        "generator_tpr_loss": losses.relativistic_loss(winner=generated, loser=real).sum(),
    }


def discriminator_loss(model: Gan, batch: Batch) -> Sums:
    with torch.no_grad():
        audio, _ = generate(model, batch, turn=0)
    real = model.discriminator(batch["audio"])
    generated = model.discriminator(audio)
    errors = losses.least_squares_loss(real, target=1) + losses.least_squares_loss(generated, target=0)
    return {
        "discriminator_loss": errors.sum(),
        "discriminator_tpr_loss": losses.relativistic_loss(winner=real, loser=generated).sum(),
    }


def step(options: Options, trainer: Trainer, micro_batches: list[MicroBatch]) -> None:
    # A rehearsal measures memory and compiles, so it must take the costliest path.
    is_rehearsal = trainer.mode == "rehearsal"
    discriminators_learn = is_rehearsal or trainer.step > options.mel_only_steps
    discriminators_judge = is_rehearsal or trainer.step > options.mel_only_steps + options.discriminator_warmup_steps
    if discriminators_learn:
        trainer.update(discriminator_loss, micro_batches, network="discriminator")
    trainer.update(generator_loss if discriminators_judge else reconstruction_loss, micro_batches, network="generator")


def preview(weights: Weights, owner: Owner, row: dict[str, Any], device: torch.device) -> dict[str, Audio]:
    rate = owner.config.sampling_rate
    recorded = torch.from_numpy(samples_of(row)[: PREVIEW_SECONDS * rate])
    generator = exported.with_weights(lambda: Hift(owner.config), files.generator_weights(weights), "the vocoder")
    rebuilt = vocode(generator.to(device).eval(), owner.log_mel(recorded))
    return {"speech": Audio(rebuilt, rate), "recording": Audio(recorded, rate)}


def in_crops(split: PreparedSplit | None, crop_frames: int) -> Split | None:
    """Every row costs one crop, however long its clip is."""
    if split is None:
        return None
    return Split(split.rows, np.full_like(split.lengths, crop_frames), split.fingerprint)


def main(run: Run[Options]) -> None:
    options = run.options
    model = options.model and as_starting_model(options.model, options.eval_only)
    owner = shaped_for(options, run.fetch(lambda: open_owner(model)))
    config = owner.config
    logger.info("The vocoder starts from %s", owner.folder / files.WEIGHTS if owner.folder else "random weights")
    settings = DataSettings.from_options(
        options,
        lambda: SAMPLE,
        sample_rate=config.sampling_rate,
        hop=config.samples_per_frame,
        max_seconds=options.max_seconds,
        min_sample_rate=options.min_sample_rate,
        columns=options.columns,
        audio_dir=options.audio_dir,
    )
    data = PreparedData.open(
        run.prepare(lambda: prepare(settings, options.cache_dir, options.preprocessing_num_workers))
    )
    crop_frames = round(options.crop_seconds * config.sampling_rate / config.samples_per_frame)
    train_split = in_crops(data.train, crop_frames)
    eval_split = in_crops(data.eval, crop_frames)
    preview_split = eval_split or train_split
    assert preview_split is not None

    def skeleton() -> Gan:
        with torch.device("meta"):
            return build_gan(options, owner, loads_weights=False)

    task = Task(
        train=train_split,
        eval=eval_split,
        data_report=data.report,
        show_example=partial(show_example, sample_rate=config.sampling_rate),
        collate=CropCollator(owner.log_mel, crop_frames, config.samples_per_frame, (*LOSS_WEIGHTS, "mel_error")),
        build_model=lambda: build_gan(options, owner),
        networks=("generator", "discriminator"),
        step=partial(step, options),
        # Only evaluation uses this. A discriminator's verdict changes as it learns, so it cannot rank checkpoints.
        compute_loss=reconstruction_loss,
        loss_weights=LOSS_WEIGHTS,
        blocks=blocks_of,
        skeleton=skeleton,
        export=partial(owner.export, config),
        export_kit=partial(owner.export, config, {}),
        preview=lambda weights: preview(weights, owner, preview_split.rows[0], run.world.device),
        description="A speech model with a HiFT vocoder, which is the part that this run trained.",
    )
    train(run, task)


if __name__ == "__main__":
    run_script(Options, main, __doc__)
