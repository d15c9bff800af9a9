"""Trains CosyVoice's flow model, which turns speech tokens and a speaker vector into a mel spectrogram.

accelerate launch scripts/train_cosyvoice_flow.py        # a small flow on the built-in sample
accelerate launch scripts/train_cosyvoice_flow.py --model outputs/train_cosyvoice/final --train_data my_corpus
"""

import itertools
import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import trainyard.quick_imports

import numpy as np
import torch

from data_prep.cosyvoice.flow_collator import FlowCollator, crop
from data_prep.cosyvoice.flow_rows import mel_of, prepare, show_example, speaker_of
from data_prep.cosyvoice.passes import DataSettings
from data_prep.cosyvoice.prepare import SAMPLE
from data_prep.cosyvoice.screening import Filters
from data_prep.prepared import PreparedData
from exporting.on_demand import as_starting_model
from inference.cosyvoice.renderer import Renderer
from inference.cosyvoice.scoring import Sentence, SpeechScorer
from modeling import exported
from modeling.cosyvoice.codec import FILE_NAME as CODEC_FILE
from modeling.cosyvoice.codec import MelCodec
from modeling.cosyvoice.config import CODES_PER_SECOND, OFFICIAL_CODES
from modeling.cosyvoice.flow.config import FRAMES_PER_TOKEN, MEL_BINS, FlowConfig
from modeling.cosyvoice.flow.model import Flow
from modeling.cosyvoice.flow.sampling import FlowPrompt, make_mels
from modeling.cosyvoice.parts import FLOW_WEIGHTS, Parts
from modeling.cosyvoice.speakers import read_speaker_vectors, store_speakers
from modeling.model_source import may_hold
from modeling.recomputing import blocks_of, set_recomputing
from modeling.whisper import find_whisper
from training.command_line import option
from training.options import TrainingOptions
from training.run import Run, run_script
from training.task import Audio, Batch, Split, Sums, Task, Weights
from training.train import train
from trainyard.errors import UserError

logger = logging.getLogger(__name__)
_flow = partial(option, group="the flow")
_new_flow = partial(option, group="a new flow", at_least=1)
_data = partial(option, group="model and data")
_filter = partial(option, group="filters", at_least=0)
_score = partial(option, group="scoring", sets_course=False)
SMALL_FLOW: dict[str, Any] = {
    "estimator": "unet",
    "hidden_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "guidance": 0.0,
    "temperature": 0.3,
}
DEFAULT_CODEC_SIZE = 1024
DEMO = {"num_train_epochs": 30.0, "global_batch_size": 8, "eval_steps": 150}
CONTENT_ERROR = 0.25
ROWS_FOR_STATISTICS = 2048


@dataclass
class Options(TrainingOptions):
    from_scratch: bool = _flow(False, "Start from random weights, although --model has a flow")
    streaming_prob: float = _flow(0.5, "Chance that a row trains with the masks of streaming", at_least=0, at_most=1)
    dropout: float = _flow(
        0.0, "Upstream's is 0.1. With dropout, the layout changes the draws", at_least=0, at_most=0.9
    )
    use_spk_embedding: bool = _flow(False, "Train with each speaker's mean vector, and not with each clip's own")
    crop_seconds: float | None = _flow(None, "Train on a random piece of longer clips", at_least=0.2)

    estimator: Literal["unet", "dit"] | None = _new_flow(
        None, "CosyVoice2's design, or CosyVoice3's (default: unet)", at_least=None
    )
    hidden_size: int | None = _new_flow(None, "Width of the estimator (default: 96)")
    num_hidden_layers: int | None = _new_flow(None, "Its middle stages, or its blocks (default: 1)")
    num_attention_heads: int | None = _new_flow(None, "Attention heads (default: 2)")
    guidance: float | None = _new_flow(None, "Strength of classifier-free guidance (default: 0)", at_least=0)
    temperature: float | None = _new_flow(
        None, "Scale of the noise that synthesis starts from (default: 0.3)", at_least=0
    )
    codec_size: int | None = _new_flow(
        None, "Codes of the built-in codec, without --model (default: 1024)", at_most=8192
    )
    speech_token_size: int | None = _new_flow(None, "Number of codes, if the data brings tokens (default: 6561)")

    min_seconds: float = _filter(Filters.min_seconds, "Leave out shorter clips")
    max_seconds: float = _filter(Filters.max_seconds, "Leave out longer clips")
    min_sample_rate: int = _filter(Filters.min_sample_rate, "Leave out audio at a lower rate")

    speech_token_source: Literal["auto", "data", "audio"] = _data(
        "auto", "Take speech tokens from the data, or make them from the audio; auto: from the data where it has them"
    )
    speaker_from_folder: int = _data(
        0, "Name speakers after the folder this many levels above each recording; 0: by the data", at_least=0
    )
    columns: list[str] = _data(
        [], "What a table's columns hold, such as words=text or 2=text; NAME=_ ignores one", sets_course=False
    )
    audio_dir: str | None = _data(None, "Where a table's recordings are, if elsewhere", is_path=True, sets_course=False)

    eval_sentences: int = _score(16, "Held-out sentences that each evaluation speaks and scores", at_least=0)
    asr_model: str | None = _score(None, "A Whisper model, for eval_word_error_rate", is_path=True)
    asr_language: str | None = _score(None, "The language that Whisper listens for, such as en (default: its guess)")

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        if may_hold(given.get("model"), FLOW_WEIGHTS) and not given.get("from_scratch"):  # upstream's fine-tuning
            return {"learning_rate": 1e-5, "lr_scheduler_type": "constant", "max_grad_norm": 5.0}
        new = {"learning_rate": 2e-3, "adam_beta2": 0.99}
        return new if given.get("train_data") else {**new, **DEMO}

    @property
    def given_shape(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SMALL_FLOW if getattr(self, name) is not None}


def starts_from_weights(options: Options, parts: Parts, has_tokenizer: bool) -> bool:
    has_weights = parts.has_flow and not options.from_scratch
    if has_weights and options.given_shape:
        name = next(iter(options.given_shape))
        raise UserError(f"--{name} shapes a new flow, and --model has one. Add --from_scratch true")
    if has_tokenizer and (options.codec_size or options.speech_token_size):
        raise UserError("--model has its speech tokens already, so --codec_size and --speech_token_size do not apply")
    if options.eval_only and not has_weights:
        raise UserError("--eval_only needs a --model that has a flow")
    return has_weights


def sample_of(data: PreparedData) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens of rows from all over the training set, and their mels as [tokens, 2, 80]."""
    assert data.train is not None
    positions = np.unique(np.linspace(0, len(data.train.rows) - 1, ROWS_FOR_STATISTICS, dtype=int))
    rows = [data.train.rows[int(position)] for position in positions]
    tokens = torch.tensor([token for row in rows for token in row["speech_tokens"]])
    return tokens, torch.cat([mel_of(row) for row in rows]).unflatten(0, (-1, FRAMES_PER_TOKEN))


def start_from_mean_mels(model: Flow, data: PreparedData) -> None:
    """Each token's embedding begins as the mean of its frames, so that tokens which sound alike lie near each other."""
    tokens, mels = sample_of(data)
    table = model.input_embedding.weight
    counts = torch.bincount(tokens, minlength=len(table)).clamp_min(1)
    sums = torch.zeros(len(table), FRAMES_PER_TOKEN * MEL_BINS).index_add_(
        0, tokens, model.standardise(mels).flatten(1)
    )
    means = sums / counts[:, None]
    with torch.no_grad():
        table.copy_(means[:, : table.shape[1]])  # A DiT's table has room for one frame.
        last_layer = "final_proj" if model.config.estimator == "unet" else "proj_out"
        for parameter in model.decoder["estimator"].get_submodule(last_layer).parameters():
            parameter.zero_()  # The estimator begins without a correction.


def small_flow(options: Options, parts: Parts, codes: int, data: PreparedData) -> FlowConfig:
    shape = {**SMALL_FLOW, **options.given_shape}
    width = shape["hidden_size"]
    heads = shape["num_attention_heads"]
    if width % 16 or width % (2 * heads):
        raise UserError("--hidden_size must be a multiple of 16, and of twice --num_attention_heads")
    _, mels = sample_of(data)
    is_dit = shape["estimator"] == "dit"
    return FlowConfig(
        estimator=shape["estimator"],
        speech_token_size=codes,
        highest_frequency=parts.highest_frequency,
        token_width=MEL_BINS if is_dit else FRAMES_PER_TOKEN * MEL_BINS,
        lookahead_width=2 * width,
        encoder_heads=2,
        encoder_feed_forward=2 * width,
        encoder_blocks=1,
        upsampled_blocks=1,
        width=width,
        heads=heads,
        head_width=width // heads,
        feed_forward_multiple=2,
        depth=shape["num_hidden_layers"],
        blocks_per_stage=1,
        guidance=shape["guidance"],
        guidance_dropout=FlowConfig.guidance_dropout if shape["guidance"] else 0.0,
        temperature=shape["temperature"],
        content_error=CONTENT_ERROR,
        # They are rounded, so that a resumed run finds the same values on another processor.
        mel_mean=round(mels.mean().item(), 1),
        mel_std=max(0.1, round(mels.std().item(), 1)),
    )


def compute_loss(model: Flow, batch: Batch) -> Sums:
    """Flow matching: from a point on the straight path between noise and the mel, predict the path's direction.

    Gives a sum over the micro-batch's frames. The loop divides it by the frames of the whole global batch.
    """
    mel = model.standardise(batch["mel"])  # [frames, 80]
    noise = batch["noise"]
    time = batch["time_of_frame"][:, None]
    fading = 1 - model.config.sigma_min
    noisy = (1 - fading * time) * noise + time * mel
    target = mel - fading * noise
    velocity, content = model(noisy, batch)
    sums = {"flow_loss": (velocity.float() - target).square().mean(1).sum()}
    if model.config.content_error:  # The official models have no such term.
        sums["content_loss"] = (content.float() - mel).abs().mean(1).sum()
    return sums


@dataclass
class Listener:
    """Makes held-out rows anew from their tokens, for the scores and for TensorBoard."""

    config: FlowConfig
    parts: Parts
    rows: list[dict[str, Any]]
    scorer: SpeechScorer
    device: torch.device

    def _renderer(self, weights: Weights) -> Renderer:
        flow = exported.with_weights(lambda: Flow(self.config), weights, "the flow")
        return Renderer.load(self.parts, None, self.device, flow)

    def preview(self, weights: Weights) -> dict[str, Audio]:
        row = self.rows[0]
        (speech,) = self._renderer(weights).render([[row["speech_tokens"]]], FlowPrompt(speaker_of(row)))
        return {"speech": Audio(speech.samples, speech.sample_rate)}

    def measure(self, weights: Weights) -> dict[str, float]:
        renderer = self._renderer(weights)
        assert renderer.flow is not None
        errors = []
        sentences = []
        for row in self.rows:
            (mel,) = make_mels(renderer.flow, [row["speech_tokens"]], FlowPrompt(speaker_of(row)))
            errors.append((mel.cpu() - mel_of(row)).abs())
            if self.scorer.has_any:
                sentences.append(Sentence(renderer.from_mels([mel]), row["text"], speaker_of(row)))
        return {"mel_error": torch.cat(errors).mean().item(), **self.scorer.score(sentences, self.device)}


def data_settings(options: Options) -> DataSettings:
    return DataSettings.from_options(
        options,
        lambda: SAMPLE,
        filters=Filters(options.min_seconds, options.max_seconds, sys.maxsize, min_sample_rate=options.min_sample_rate),
        speech_token_source=options.speech_token_source,
        codec_size=options.codec_size or DEFAULT_CODEC_SIZE,
        speech_token_size=options.speech_token_size or OFFICIAL_CODES,
        speaker_from_folder=options.speaker_from_folder,
        columns=options.columns,
        audio_dir=options.audio_dir,
    )


def main(run: Run[Options]) -> None:
    options = run.options
    parts = run.fetch(
        lambda: Parts.open(as_starting_model(options.model, options.eval_only)) if options.model else Parts()
    )
    whisper_folder = run.fetch(lambda: find_whisper(options.asr_model) if options.asr_model else None)
    tokenizers = parts.tokenizers()
    has_weights = starts_from_weights(options, parts, has_tokenizer=tokenizers is not None)
    logger.info("The flow starts from %s", f"{parts.path}/{FLOW_WEIGHTS}" if has_weights else "random weights")
    settings = data_settings(options)
    workers = options.preprocessing_num_workers
    data = PreparedData.open(run.prepare(lambda: prepare(settings, parts, tokenizers, options.cache_dir, workers)))
    speakers = read_speaker_vectors(data.folder)

    new_codec = MelCodec.load(data.folder) if (data.folder / CODEC_FILE).exists() else None
    codes = tokenizers.config.speech_token_size if tokenizers else settings.speech_token_size
    if parts.flow and not options.given_shape:
        config = parts.flow
    else:
        config = small_flow(options, parts, len(new_codec.codebook) if new_codec else codes, data)

    def build_model() -> Flow:
        model = parts.load_flow(options.dropout) if has_weights else Flow(config, options.dropout)
        if not has_weights and config.content_error:
            start_from_mean_mels(model, data)
        set_recomputing(model, options.gradient_checkpointing)
        return model

    def skeleton() -> Flow:
        with torch.device("meta"):
            return Flow(config)

    def export(weights: Weights, folder: Path) -> None:
        parts.export_with_flow(config, weights, folder)
        store_speakers(speakers, folder)
        if new_codec:
            new_codec.save(folder)

    heard_split = data.eval or data.train
    assert heard_split is not None
    heard_rows = list(itertools.islice(heard_split.rows, max(options.eval_sentences, 1)))
    scorer = SpeechScorer(whisper_folder, options.asr_language, parts.speaker_encoder_file)
    listener = Listener(config, parts, heard_rows, scorer, run.world.device)

    train_split = Split.of(data.train)
    most_tokens = round(options.crop_seconds * CODES_PER_SECOND) if options.crop_seconds else None
    if train_split and most_tokens:
        train_split.lengths = np.minimum(train_split.lengths, FRAMES_PER_TOKEN * most_tokens)

    task = Task(
        train=train_split,
        eval=Split.of(data.eval),
        data_report=data.report,
        show_example=show_example,
        augment=partial(crop, most_tokens=most_tokens) if most_tokens else None,
        collate=FlowCollator(
            options.streaming_prob, config.guidance_dropout, speakers if options.use_spk_embedding else {}
        ),
        build_model=build_model,
        compute_loss=compute_loss,
        loss_weights={"flow_loss": 1.0, "content_loss": 1.0} if config.content_error else {"flow_loss": 1.0},
        blocks=blocks_of,
        pads_rows=lambda: True,
        skeleton=skeleton,
        export=export,
        export_kit=partial(export, {}),
        preview=listener.preview,
        measure=listener.measure if options.eval_sentences else None,
        description="A CosyVoice model. This run trained its flow, which turns speech tokens into a mel spectrogram.",
    )
    train(run, task)


if __name__ == "__main__":
    run_script(Options, main, __doc__)
