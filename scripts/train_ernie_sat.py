"""Trains ERNIE-SAT, which fills in masked speech from the speech around it and the phones.

accelerate launch scripts/train_ernie_sat.py        # a small model on the built-in sample
accelerate launch scripts/train_ernie_sat.py --config recipes/ernie_sat/small.yaml --train_data my_corpus

The network is a conformer over an utterance's mel frames, followed by its phones. It learns from recordings whose
phones are aligned with them. The frames of whole phones are masked, and the loss is the L1 error of those frames.
With `--text_masking`, the names of some other phones are hidden and predicted too.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import trainyard.quick_imports

import torch

from data_prep.ernie_sat.masking import Collator, Masking
from data_prep.ernie_sat.speech_data import AlignmentOptions, fit_to_data, prepare_alignments, show_alignment
from exporting.on_demand import as_starting_model
from inference.ernie_sat.preview import preview_infilling
from modeling.ernie_sat import (
    ErnieSat,
    ErnieSatConfig,
    ErnieSatFolder,
    Features,
    Stack,
    masked_l1_loss,
    phone_loss,
    training_flops,
)
from training.options import NEW_MODEL_GROUP, option
from training.run import Run, run_script
from training.task import Batch, Split, Sums, Task
from training.train import train
from trainyard import UserError


def compute_loss(model: ErnieSat, batch: Batch) -> Sums:
    """Gives sums over the micro-batch. The loop divides each by its count in the whole global batch.

    The collator gives the counts: the masked frames for the mel's sums, and the hidden phones for the others.
    """
    mels, phone_states = model(batch)  # The mel comes before and after the postnet, and both are trained.
    target = batch["speech"]  # [frames, bins]
    mel_losses = [masked_l1_loss(mel, target, batch["masked_frames"]) for mel in mels]
    sums = {
        "mlm_loss": torch.stack(mel_losses).sum(),
        "mel_l1": mel_losses[-1] / target.shape[1],  # The final mel's error in one bin is only logged.
    }
    if model.text_sfc:
        logits = model.phone_logits(phone_states, batch["scored_phones"])  # [hidden phones, vocabulary]
        hidden_phones = batch["phones"][batch["scored_phones"]]
        sums["text_mlm_loss"] = phone_loss(logits, hidden_phones)
        sums["accuracy"] = (logits.argmax(dim=1) == hidden_phones).sum()
    return sums


_new_model = partial(option, group=NEW_MODEL_GROUP, at_least=1)
FEATURES = asdict(Features())
NEW_MODEL = {
    "hidden_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 192,
    "postnet_channels": 64,
    "phones_on_frames": True,
}
DEMO = {"num_train_epochs": 10.0, "eval_steps": 100}


@dataclass
class Options(AlignmentOptions):
    text_masking: bool | None = option(None, "Also hide phones and predict them (default: the model's own, or false)")
    mlm_prob: float = option(0.8, "Share of the phones whose frames are masked", at_least=0.01, at_most=1)
    mean_phn_span: int = option(8, "Mean length of a masked span, in phones; 0: mask by frame", at_least=0)
    dropout: float | None = option(None, "Default: the model's own, or 0; published: 0.2", at_least=0, at_most=0.9)

    hidden_size: int | None = _new_model(None, "Width of the conformer (default: 96)")
    num_hidden_layers: int | None = _new_model(None, "Blocks in the encoder, and in the decoder (default: 2)")
    num_attention_heads: int | None = _new_model(None, "Attention heads (default: 2)")
    intermediate_size: int | None = _new_model(None, "Width of the feed-forward layers (default: 192)")
    postnet_channels: int | None = _new_model(None, "Width of the postnet (default: 64)")
    phones_on_frames: bool | None = _new_model(
        None, "Add phones to their frames; upstream does not (default: true)", at_least=None
    )

    sample_rate: int | None = _new_model(None, "Audio is resampled to this (default: 24000)", at_most=192000)
    n_fft: int | None = _new_model(None, "Size of the Fourier transform (default: 2048)", at_most=2**15)
    hop_length: int | None = _new_model(None, "Samples per frame (default: 300)")
    win_length: int | None = _new_model(None, "Samples in the Hann window (default: 1200)")
    n_mels: int | None = _new_model(None, "Mel bins (default: 80)", at_most=512)
    fmin: float | None = _new_model(None, "Lowest frequency (default: 80)", at_least=0)
    fmax: float | None = _new_model(None, "Highest frequency (default: 7600)")

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        if "model" in given:
            return {"global_batch_tokens": 2000}
        defaults = {**NEW_MODEL, **FEATURES, "global_batch_tokens": 1000, "learning_rate": 3e-3, "warmup_ratio": 0.05}
        if not given.get("train_data"):
            defaults.update(DEMO)
        return defaults


def new_config(options: Any) -> ErnieSatConfig:
    features = Features(**{name: getattr(options, name) for name in FEATURES})
    if not features.hop_length <= features.win_length / 2 <= features.n_fft / 2:
        raise UserError("--win_length must be at least twice --hop_length, and at most --n_fft")
    if not features.fmin < features.fmax <= features.sample_rate / 2:
        raise UserError("--fmax must be above --fmin, and at most half of --sample_rate")
    encoder = Stack(options.num_hidden_layers, options.num_attention_heads, options.intermediate_size)
    decoder = replace(encoder, convolution_kernel=31, attention_dropout=0.0)
    config = ErnieSatConfig(features, options.hidden_size, encoder, decoder, postnet_channels=options.postnet_channels)
    config.phones_on_frames = options.phones_on_frames
    config.set_dropout(0.0)
    return config


def open_start(options: Options) -> ErnieSatFolder:
    """The model to start from, without its weights yet. A new model gets its phones once the data is read."""
    source = (
        ErnieSatFolder.open(as_starting_model(options.model, options.eval_only))
        if options.model
        else ErnieSatFolder(new_config(options), phones=[])
    )
    if options.text_masking is not None:
        source.config.text_masking = options.text_masking
    if options.dropout is not None:
        source.config.set_dropout(options.dropout)
    if source.config.text_masking and (options.mlm_prob == 1 or options.mean_phn_span == 0):
        raise UserError(
            "--text_masking hides phones that are heard, so it needs --mlm_prob below 1 and --mean_phn_span"
        )
    return source


def build_model(source: ErnieSatFolder, options: Options) -> ErnieSat:
    model = source.build_model()
    if options.gradient_checkpointing:
        model.recompute_blocks()
    return model


def main(run: Run[Options]) -> None:
    options = run.options
    source = run.fetch(lambda: open_start(options))
    config = source.config
    data = prepare_alignments(run, source)
    fit_to_data(source, data, trains=not options.eval_only)
    collator = Collator(source, Masking(options.mlm_prob, options.mean_phn_span, config.text_masking))

    loss_weights = {"mlm_loss": 1.0}
    if config.text_masking:
        loss_weights["text_mlm_loss"] = 1.0

    task = Task(
        train=Split.of(data.train),
        eval=Split.of(data.eval),
        data_report=data.report,
        show_example=partial(show_alignment, features=config.features),
        collate=collator,
        build_model=lambda: build_model(source, options),
        compute_loss=compute_loss,
        loss_weights=loss_weights,
        blocks=ErnieSat.blocks,
        flops=partial(training_flops, config),
        skeleton=source.skeleton,
        export=source.export,
        export_kit=partial(source.export, {}),
        preview=partial(preview_infilling, source, collator, data),
        description="An ERNIE-SAT model, which edits and continues recorded speech with `edit_speech`.",
    )
    train(run, task)


if __name__ == "__main__":
    run_script(Options, main, __doc__)
