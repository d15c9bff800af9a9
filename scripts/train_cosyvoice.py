"""Trains the language model of CosyVoice2 or CosyVoice3, which turns text into speech tokens.

accelerate launch scripts/train_cosyvoice.py        # a small model on the built-in sample
accelerate launch scripts/train_cosyvoice.py --config recipes/cosyvoice/finetune.yaml --train_data my_corpus
"""

import itertools
import logging
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import trainyard.quick_imports

import torch

from data_prep.cosyvoice.collator import Collator, PairCollator
from data_prep.cosyvoice.passes import DataSettings
from data_prep.cosyvoice.prepare import SAMPLE, prepare
from data_prep.cosyvoice.preview import show_example
from data_prep.cosyvoice.screening import Filters
from data_prep.prepared import PreparedData
from data_prep.speech.audio import write_wav
from exporting.on_demand import as_starting_model
from inference.cosyvoice.listening import SampleSynthesizer
from inference.cosyvoice.scoring import SpeechScorer
from modeling.cosyvoice.codec import FILE_NAME as CODEC_FILE
from modeling.cosyvoice.codec import MelCodec
from modeling.cosyvoice.config import (
    BUILT_IN_CODEC,
    COSYVOICE3_TOKENIZER,
    FROM_DATA,
    OFFICIAL_CODES,
    OFFICIAL_TOKENIZER,
)
from modeling.cosyvoice.folder import CosyVoiceFolder
from modeling.cosyvoice.model import CosyVoiceLM
from modeling.cosyvoice.parts import Parts
from modeling.cosyvoice.speakers import read_speaker_vectors, store_speakers
from modeling.cosyvoice.text_tokenizer import COSYVOICE3_PREAMBLE, END_OF_PROMPT
from modeling.decoder_flops import DecoderFlops
from modeling.llm.preference_losses import dpo_loss
from modeling.model_source import check_new_shape
from modeling.token_scores import TokenScores, label_smoothing_loss
from modeling.whisper import find_whisper
from training.command_line import option
from training.options import NEW_MODEL_GROUP, TrainingOptions
from training.run import Run, run_script
from training.setup import Setup
from training.task import Audio, Batch, Split, Sums, Task, Weights
from training.train import train
from trainyard.errors import UserError
from trainyard.fingerprints import fingerprint_files
from trainyard.run_folder import FINAL

logger = logging.getLogger(__name__)
_new_model = partial(option, group=NEW_MODEL_GROUP, at_least=1)
_data = partial(option, group="model and data")
_filter = partial(option, group="filters", at_least=0)
_score = partial(option, group="scoring", sets_course=False)
NEW_MODEL = {
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "codec_size": 1024,
    "speech_token_size": OFFICIAL_CODES,
}
DEMO = {"num_train_epochs": 25.0, "global_batch_size": 8, "eval_steps": 150}
SCORED_SENTENCES = 16
COSYVOICE3_DESCRIPTION = f"""\
A CosyVoice3 language model. The official CosyVoice runtime opens this folder as a model. Its input must begin with an
instruction and `{END_OF_PROMPT}`:

```python
from cosyvoice.cli.cosyvoice import AutoModel

model = AutoModel(model_dir="PATH/TO/THIS/FOLDER")
text = "{COSYVOICE3_PREAMBLE}{END_OF_PROMPT}Close the gate."
pieces = [piece["tts_speech"] for piece in model.inference_sft(text, model.list_available_spks()[0])]
```"""
DESCRIPTIONS = {
    OFFICIAL_TOKENIZER: "A CosyVoice2 language model. The official CosyVoice runtime opens this folder as a model.",
    COSYVOICE3_TOKENIZER: COSYVOICE3_DESCRIPTION,
    BUILT_IN_CODEC: "A text-to-speech model over Trainyard's built-in codec, which is far from CosyVoice's quality.",
    FROM_DATA: "A CosyVoice2-style language model from text to the speech tokens of its training data.",
}


@dataclass
class Options(TrainingOptions):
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
    speaker_from_folder: int = _data(
        0, "Name speakers after the folder this many levels above each recording; 0: by the data", at_least=0
    )

    method: Literal["sft", "dpo"] = option("sft", "dpo also learns to prefer each row's speech to its rejected one")
    beta: float = option(0.01, "For dpo: how sharply the preference counts", at_least=0)

    eval_sentences: int | None = _score(
        None, "Held-out sentences that each evaluation speaks and scores (default: 16 with --asr_model)", at_least=0
    )
    asr_model: str | None = _score(None, "A Whisper model, for eval_word_error_rate", is_path=True)
    asr_language: str | None = _score(None, "The language that Whisper listens for, such as en (default: its guess)")

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        if "model" in given:  # upstream's fine-tuning
            return {"learning_rate": 1e-5, "lr_scheduler_type": "constant", "max_grad_norm": 5.0}
        defaults = {**NEW_MODEL, "learning_rate": 2e-3}
        if not given.get("train_data"):
            defaults.update(DEMO)
        return defaults

    @classmethod
    def unused_with(cls, values: Mapping[str, Any]) -> set[str]:
        return super().unused_with(values) | (set() if values.get("method") == "dpo" else {"beta"})

    def __post_init__(self) -> None:
        super().__post_init__()
        check_new_shape(self.model, {name: getattr(self, name) for name in NEW_MODEL})
        if self.method == "dpo" and not self.model:
            raise UserError("--method dpo needs a trained --model, which is also its reference")
        if self.eval_sentences is None:
            self.eval_sentences = SCORED_SENTENCES if self.asr_model else 0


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
        speaker_from_folder=options.speaker_from_folder,
        needs_rejected=options.method == "dpo",
    )


def new_model(options: Options, data: PreparedData) -> CosyVoiceFolder:
    assert options.hidden_size and options.num_hidden_layers and options.num_attention_heads
    assert options.speech_token_size
    shape = (options.hidden_size, options.num_hidden_layers, options.num_attention_heads)
    codec = MelCodec.load(data.folder) if (data.folder / CODEC_FILE).exists() else None
    return CosyVoiceFolder.new(*shape, codes=codec or options.speech_token_size)


def build_model(source: CosyVoiceFolder, options: Options, compiles: bool = False) -> CosyVoiceLM:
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


def mean_logps(scores: TokenScores, batch: Batch) -> torch.Tensor:
    """[pairs, 2]. The mean log-probability of the targets of each chosen reading, and of each rejected one."""
    counts = batch["targets_per_sequence"]
    sums = scores.log_probs.new_zeros(len(counts)).index_add(0, batch["sequence_of_target"], scores.log_probs)
    return (sums / counts).view(2, -1).T


def reference_logps(model: CosyVoiceLM, batch: Batch) -> torch.Tensor:
    """[pairs, 4]. `mean_logps` in the unistream layout, and then in the bistream one."""
    return torch.cat([mean_logps(model.score(layout), layout) for layout in batch["layouts"]], dim=1)


def compute_dpo_loss(model: CosyVoiceLM, batch: Batch, smoothing: float, beta: float) -> Sums:
    """Upstream's sum of two terms: the usual loss on the chosen readings, and DPO on mean log-probabilities."""
    scores = model.score(batch, with_means=smoothing > 0)
    chosen_logratios, rejected_logratios = (mean_logps(scores, batch) - batch["reference_logps"]).unbind(1)
    token_losses = -scores.log_probs
    if smoothing:
        token_losses = label_smoothing_loss(scores, smoothing, model.config.speech_vocabulary)
    chosen = slice(batch["chosen_targets"])
    return {
        "sft_loss": token_losses[chosen].sum(),
        "dpo_loss": dpo_loss(chosen_logratios, rejected_logratios, beta).sum(),
        "accuracy": scores.hits[chosen].sum(),
        "reward_accuracy": (chosen_logratios > rejected_logratios).sum(),
        "chosen_reward": beta * chosen_logratios.sum().detach(),
        "rejected_reward": beta * rejected_logratios.sum().detach(),
    }


def as_dpo(task: Task, source: CosyVoiceFolder, run: Run[Options]) -> Task:
    options = run.options
    weights_file = source.weights_file
    assert weights_file is not None
    reference = run.on_main(lambda: fingerprint_files([weights_file]))

    def ask_the_reference(setup: Setup) -> None:
        setup.add_column("reference", reference_logps, width=4, identity=reference)

    return replace(
        task,
        collate=PairCollator(source.config, options.bistream_prob),
        compute_loss=partial(compute_dpo_loss, smoothing=options.lsm_weight, beta=options.beta),
        loss_weights={"sft_loss": 1.0, "dpo_loss": 1.0},
        before_training=ask_the_reference,
        frozen_models={"model": reference},
    )


def judges_for(options: Options, parts: Parts, listener: SampleSynthesizer) -> SpeechScorer:
    scorer = SpeechScorer(
        find_whisper(options.asr_model) if options.asr_model else None,
        options.asr_language,
        parts.speaker_encoder_file if parts.has_flow else None,
    )
    if options.eval_sentences and not listener.can_speak:
        raise UserError("the scores need audio, and this model has neither a flow nor the built-in codec")
    if options.eval_sentences and not scorer.has_any:
        raise UserError("--eval_sentences needs --asr_model, or a --model with a speaker encoder")
    return scorer


def main(run: Run[Options]) -> None:
    options = run.options
    start = run.fetch(
        lambda: CosyVoiceFolder.open(as_starting_model(options.model, options.eval_only)) if options.model else None
    )
    settings = data_settings(options)
    workers = options.preprocessing_num_workers
    data = PreparedData.open(run.prepare(lambda: prepare(settings, start, options.cache_dir, workers)))
    logger.info("Speech tokens: %s", data.report["speech_tokenizer"])
    source = start or new_model(options, data)
    with torch.device("meta"):
        skeleton = CosyVoiceLM(source.config)
    speakers = read_speaker_vectors(data.folder)
    listener = SampleSynthesizer(source, speakers or read_speaker_vectors(source.path), run.world.device)
    scorer = run.fetch(lambda: judges_for(options, Parts.in_folder(source.path), listener))
    splits = [split.rows for split in (data.train, data.eval) if split]
    sample_row = splits[0][0]
    heard_rows = splits[-1]  # They are held out, if any rows are.

    def audio_of(weights: Weights, row: dict[str, Any]) -> Audio:
        (sentence,) = listener.speak(weights, [row])
        return Audio(sentence.speech.samples, sentence.speech.sample_rate)

    def preview(weights: Weights) -> dict[str, Audio]:
        return {"speech": audio_of(weights, heard_rows[0])}

    def measure(weights: Weights) -> dict[str, float]:
        rows = list(itertools.islice(heard_rows, options.eval_sentences))
        return scorer.score(listener.speak(weights, rows), run.world.device)

    def export(weights: Weights, folder: Path) -> None:
        source.export(weights, folder)
        store_speakers(speakers, folder)
        if weights and listener.can_speak:
            sample = audio_of(weights, sample_row)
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
        export_kit=partial(export, {}),
        preview=preview if listener.can_speak else None,
        measure=measure if options.eval_sentences else None,
        description=DESCRIPTIONS[source.config.speech_tokenizer_kind],
    )
    train(run, as_dpo(task, source, run) if options.method == "dpo" else task)
    if run.folder.finished and listener.can_speak:
        text = source.text_tokenizer.decode(sample_row["text_tokens"])
        logger.info('Listen to %s: "%s"', run.path / FINAL / "sample.wav", text)


if __name__ == "__main__":
    run_script(Options, main, __doc__)
