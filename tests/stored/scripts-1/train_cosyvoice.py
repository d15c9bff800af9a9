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
from data_prep.cosyvoice.screening import Filters
from data_prep.prepared import PreparedData
from data_prep.speech.audio import write_wav
from modeling.cosyvoice.codec import FILE_NAME as CODEC_FILE
from modeling.cosyvoice.codec import MelCodec
from modeling.cosyvoice.config import BUILT_IN_CODEC, FROM_DATA, OFFICIAL_CODES, OFFICIAL_TOKENIZER
from modeling.cosyvoice.decoding import generate
from modeling.cosyvoice.folder import ModelFolder
from modeling.cosyvoice.model import CosyVoiceLM
from modeling.model_source import check_new_shape
from training.command_line import option
from training.compiling import CompilingOptions, compile_blocks
from training.options import NEW_MODEL_GROUP
from training.run import Run, run_script
from training.task import Audio, Batch, Split, Sums, Task, Weights
from training.train import train
from trainyard.run_folder import FINAL

logger = logging.getLogger(__name__)
_new_model = partial(option, group=NEW_MODEL_GROUP, at_least=1)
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

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        if "model" in given:  # upstream's fine-tuning
            return {"learning_rate": 1e-5, "lr_scheduler_type": "constant", "max_grad_norm": 5.0}
        return {**NEW_MODEL, "learning_rate": 2e-3, **({} if given.get("train_data") else DEMO)}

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
    )


def new_model(options: Options, data: PreparedData) -> ModelFolder:
    assert (
        options.hidden_size and options.num_hidden_layers and options.num_attention_heads and options.speech_token_size
    )
    shape = (options.hidden_size, options.num_hidden_layers, options.num_attention_heads)
    codec = MelCodec.load(data.folder) if (data.folder / CODEC_FILE).exists() else None
    return ModelFolder.new(*shape, codes=codec or options.speech_token_size)


def build_model(source: ModelFolder, options: Options) -> CosyVoiceLM:
    if options.attention_dropout is not None:
        source.config.backbone["attention_dropout"] = options.attention_dropout
    model = source.build_model()
    if options.gradient_checkpointing:
        model.backbone.gradient_checkpointing_enable({"use_reentrant": False})
    if options.torch_compile:
        compile_blocks(model.backbone.layers)
    return model


def compute_loss(model: CosyVoiceLM, batch: Batch, smoothing: float) -> Sums:
    loss, hits = model(batch, smoothing)
    return {"loss": loss, "accuracy": hits}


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
    settings, workers = data_settings(options), options.preprocessing_num_workers
    data = PreparedData.open(run.prepare(lambda: prepare(settings, start, options.cache_dir, workers)))
    logger.info("Speech tokens: %s", data.report["speech_tokenizer"])
    source = start or new_model(options, data)
    first_rows = [split.rows[0] for split in (data.train, data.eval) if split]
    sample_row, preview_row = first_rows[0], first_rows[-1]

    def export(weights: Weights, folder: Path) -> None:
        source.export(weights, folder)
        if source.codec:
            sample = say(weights, source, sample_row)
            write_wav(folder / "sample.wav", sample.samples, sample.sample_rate)

    task = Task(
        train=Split.of(data.train),
        eval=Split.of(data.eval),
        data_report=data.report,
        collate=Collator(source.config, options.bistream_prob),
        build_model=partial(build_model, source, options),
        compute_loss=partial(compute_loss, smoothing=options.lsm_weight),
        export=export,
        preview=(lambda weights: {"speech": say(weights, source, preview_row)}) if source.codec else None,
        description=DESCRIPTIONS[source.config.speech_tokenizer_kind],
    )
    train(run, task)
    if run.folder.finished and source.codec:
        text = source.text_tokenizer.decode(sample_row["text_tokens"])
        logger.info('Listen to %s: "%s"', run.path / FINAL / "sample.wav", text)


if __name__ == "__main__":
    run_script(Options, main, __doc__)
