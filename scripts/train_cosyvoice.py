"""Trains the CosyVoice2 language model, which turns text into speech tokens.

accelerate launch scripts/train_cosyvoice.py        # a small model on the built-in sample
accelerate launch scripts/train_cosyvoice.py --config recipes/cosyvoice/finetune.yaml --train_data my_corpus
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, Literal

import trainyard.quick_imports

import torch

from data_prep.cosyvoice.collator import Collator
from data_prep.cosyvoice.prepare import SAMPLE, DataSettings, prepare
from data_prep.cosyvoice.preview import show_example
from data_prep.cosyvoice.screening import Filters
from data_prep.prepared import PreparedData
from data_prep.speech.audio import write_wav
from modeling.cosyvoice.codec import FILE_NAME as CODEC_FILE
from modeling.cosyvoice.codec import MelCodec
from modeling.cosyvoice.config import BUILT_IN_CODEC, FROM_DATA, OFFICIAL_CODES, OFFICIAL_TOKENIZER
from modeling.cosyvoice.decoding import generate
from modeling.cosyvoice.folder import ModelFolder
from modeling.cosyvoice.model import CosyVoiceLM
from modeling.decoder_flops import DecoderFlops
from modeling.model_source import check_new_shape
from modeling.token_scores import label_smoothing_loss
from training.command_line import option
from training.options import NEW_MODEL_GROUP, CompilingOptions
from training.run import Run, run_script
from training.task import Audio, Batch, Split, Sums, Task, Weights
from training.train import train
from trainyard.run_folder import FINAL

logger = logging.getLogger(__name__)
_new_model = partial(option, group=NEW_MODEL_GROUP, at_least=1)
_data = partial(option, group="model and data")
_filter = partial(option, group="filters", at_least=0)
NEW_MODEL = {
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "codec_size": 1024,
    "speech_token_size": OFFICIAL_CODES,
}
DEMO = {"num_train_epochs": 25.0, "global_batch_size": 8, "logging_steps": 50, "eval_steps": 150}
DESCRIPTIONS = {
    OFFICIAL_TOKENIZER: "A CosyVoice2 language model. The official CosyVoice runtime opens this folder as a model.",
    BUILT_IN_CODEC: "A text-to-speech model over Trainyard's built-in codec, which is far from CosyVoice's quality.",
    FROM_DATA: "A CosyVoice2-style language model from text to the speech tokens of its training data.",
}


@dataclass
class Options(CompilingOptions):
    bistream_prob: float = option(0.5, "Chance of the streaming layout, where a row allows it", at_least=0, at_most=1)
    lsm_weight: float = option(0.0, "Label smoothing, as upstream defines it", at_least=0, at_most=0.99)
    attention_dropout: float | None = option(None, "Default: the model's own", at_least=0, at_most=0.99)
    speech_token_source: Literal["auto", "data", "audio"] = option(
        "auto", "Take speech tokens from the data, or make them from the audio; auto: from the data where it has them"
    )

    hidden_size: int | None = _new_model(None, "Width of the decoder (default: 128)")
    num_hidden_layers: int | None = _new_model(None, "Depth of the decoder (default: 3)")
    num_attention_heads: int | None = _new_model(None, "Attention heads (default: 4)")
    codec_size: int | None = _new_model(None, "Codes of the built-in codec (default: 1024)", at_most=8192)
    speech_token_size: int | None = _new_model(None, "Number of codes, if the data brings tokens (default: 6561)")

    min_seconds: float = _filter(Filters.min_seconds, "Leave out shorter clips")
    max_seconds: float = _filter(Filters.max_seconds, "Leave out longer clips")
    max_text_tokens: int = _filter(Filters.max_text_tokens, "Leave out longer texts")
    min_text_tokens_per_second: float = _filter(Filters.min_text_tokens_per_second, "Leave out slower speech")
    max_text_tokens_per_second: float | None = _filter(None, "Leave out faster speech")
    min_sample_rate: int = _filter(Filters.min_sample_rate, "Leave out audio at a lower rate")

    columns: list[str] = _data(
        [], "What a table's columns hold, such as words=text or 2=text; NAME=_ ignores one", sets_course=False
    )
    audio_dir: str | None = _data(None, "Where a table's recordings are, if elsewhere", is_path=True, sets_course=False)

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        if "model" in given:  # upstream's fine-tuning
            return {"learning_rate": 1e-5, "lr_scheduler_type": "constant", "max_grad_norm": 5.0}
        defaults = {**NEW_MODEL, "learning_rate": 2e-3}
        if not given.get("train_data"):
            defaults.update(DEMO)
        return defaults

    def __post_init__(self) -> None:
        super().__post_init__()
        check_new_shape(self.model, {name: getattr(self, name) for name in NEW_MODEL})


def data_settings(options: Options) -> DataSettings:
    return DataSettings.from_options(
        options,
        lambda: SAMPLE,
        filters=Filters(**{field.name: getattr(options, field.name) for field in fields(Filters)}),
        speech_token_source=options.speech_token_source,
        codec_size=options.codec_size or 0,
        speech_token_size=options.speech_token_size or 0,
        columns=options.columns,
        audio_dir=options.audio_dir,
    )


def new_model(options: Options, data: PreparedData) -> ModelFolder:
    assert options.hidden_size and options.num_hidden_layers and options.num_attention_heads
    assert options.speech_token_size
    shape = (options.hidden_size, options.num_hidden_layers, options.num_attention_heads)
    codec = MelCodec.load(data.folder) if (data.folder / CODEC_FILE).exists() else None
    return ModelFolder.new(*shape, codes=codec or options.speech_token_size)


def build_model(source: ModelFolder, options: Options, compiles: bool = False) -> CosyVoiceLM:
    if options.attention_dropout is not None:
        source.config.backbone["attention_dropout"] = options.attention_dropout
    model = source.build_model()
    model.compiles_softmax = compiles
    if options.gradient_checkpointing:
        model.backbone.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def count_flops(skeleton: CosyVoiceLM) -> DecoderFlops:
    return DecoderFlops.of(skeleton.backbone.layers, skeleton.llm_decoder, skeleton.backbone.config)


def compute_loss(model: CosyVoiceLM, batch: Batch, smoothing: float) -> Sums:
    """Gives sums over the micro-batch. The loop divides each by its count of targets in the whole global batch."""
    scores = model.score(batch, with_means=smoothing > 0)  # Each field is [targets].
    if smoothing:
        loss = label_smoothing_loss(scores, smoothing, model.config.speech_vocabulary).sum()
    else:
        loss = -scores.log_probs.sum()
    return {"loss": loss, "accuracy": scores.hits.sum()}


def say(weights: Weights, source: ModelFolder, row: dict[str, Any]) -> Audio:
    """The row's text in the model's voice. Only a model with the built-in codec can be heard here."""
    assert source.codec is not None
    model = CosyVoiceLM.from_weights(source.config, weights).eval()
    generator = torch.Generator().manual_seed(0)
    tokens = generate(model, row["text_tokens"], generator, max_tokens=2 * len(row["speech_tokens"]))
    return Audio(source.codec.decode(tokens), source.codec.sample_rate)


def main(run: Run[Options]) -> None:
    options = run.options
    start = run.fetch(lambda: ModelFolder.open(options.model) if options.model else None)
    settings = data_settings(options)
    workers = options.preprocessing_num_workers
    data = PreparedData.open(run.prepare(lambda: prepare(settings, start, options.cache_dir, workers)))
    logger.info("Speech tokens: %s", data.report["speech_tokenizer"])
    source = start or new_model(options, data)
    with torch.device("meta"):
        skeleton = CosyVoiceLM(source.config)
    first_rows = [split.rows[0] for split in (data.train, data.eval) if split]
    sample_row = first_rows[0]
    preview_row = first_rows[-1]  # It is a held-out row, if there is any.

    def preview(weights: Weights) -> dict[str, Audio]:
        return {"speech": say(weights, source, preview_row)}

    def export(weights: Weights, folder: Path) -> None:
        source.export(weights, folder)
        if source.codec:
            sample = say(weights, source, sample_row)
            write_wav(folder / "sample.wav", sample.samples, sample.sample_rate)

    task = Task(
        train=Split.of(data.train),
        eval=Split.of(data.eval),
        data_report=data.report,
        show_example=partial(show_example, text_tokenizer=source.text_tokenizer),
        collate=Collator(source.config, options.bistream_prob),
        build_model=lambda: build_model(source, options, run.compiles),
        compute_loss=partial(compute_loss, smoothing=options.lsm_weight),
        blocks=lambda model: model.backbone.layers,
        flops=count_flops(skeleton),
        skeleton=lambda: skeleton,
        export=export,
        preview=preview if source.codec else None,
        description=DESCRIPTIONS[source.config.speech_tokenizer_kind],
    )
    train(run, task)
    if run.folder.finished and source.codec:
        text = source.text_tokenizer.decode(sample_row["text_tokens"])
        logger.info('Listen to %s: "%s"', run.path / FINAL / "sample.wav", text)


if __name__ == "__main__":
    run_script(Options, main, __doc__)
