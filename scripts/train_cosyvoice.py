"""Trains the language model of CosyVoice2 or CosyVoice3, which turns text into speech tokens.

accelerate launch scripts/train_cosyvoice.py        # a small model on the built-in sample
accelerate launch scripts/train_cosyvoice.py --config recipes/cosyvoice/finetune.yaml --train_data my_corpus

The network is a Qwen2 decoder over interleaved text and speech tokens, with a head for speech tokens only. It learns
from transcribed recordings, of which each second is 25 speech tokens. Each epoch, a row gets one of two layouts:

    unistream  input   START  t1 ... t7  TASK  s1 ... s23  s24
               target  -      -  ... -   s1    s2 ... s24  END

    bistream   input   START  t1 ... t4  t5  s1 ... s14  s15   t6  t7  TASK  s16 ... s23  s24
               target  -      -  ... -   s1  s2 ... s15  FILL  -   -   s16   s17 ... s24  END

Bistream takes turns of 5 text and 15 speech tokens, so that speech can begin before the text is complete. FILL asks
for more text. The loss is the cross-entropy of the targets. `--method dpo` adds a preference between two readings.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import trainyard.quick_imports

import torch

from data_prep.cosyvoice import Collator, PairCollator, SpeechData, SpeechTokenOptions, prepare_tokens, show_tokens
from exporting.on_demand import as_starting_model
from inference.cosyvoice.listening import SpeechSamples, fetch_whisper
from modeling.cosyvoice import OFFICIAL_CODES, CosyVoiceFolder, CosyVoiceLM, store_speakers
from modeling.llm.preference_losses import dpo_loss
from modeling.token_scores import TokenScores, label_smoothing_loss
from training.options import NEW_MODEL_GROUP, option
from training.run import Run, run_script
from training.task import Batch, Split, Sums, Task, Weights
from training.train import train
from trainyard import UserError


def compute_loss(model: CosyVoiceLM, batch: Batch, smoothing: float) -> Sums:
    """Gives sums over the micro-batch. The loop divides each by its count of targets in the whole global batch."""
    scores = model.score(batch, with_means=smoothing > 0)  # Each field is [targets].
    if smoothing:
        loss = label_smoothing_loss(scores, smoothing, model.config.speech_vocabulary).sum()
    else:
        loss = -scores.log_probs.sum()
    return {"loss": loss, "accuracy": scores.hits.sum()}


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


def mean_logps(scores: TokenScores, batch: Batch) -> torch.Tensor:
    """[pairs, 2]. The mean log-probability of the targets of each chosen reading, and of each rejected one."""
    counts = batch["targets_per_sequence"]
    sums = scores.log_probs.new_zeros(len(counts)).index_add(0, batch["sequence_of_target"], scores.log_probs)
    return (sums / counts).view(2, -1).T


def reference_logps(model: CosyVoiceLM, batch: Batch) -> torch.Tensor:
    """[pairs, 4]. `mean_logps` in the unistream layout, and then in the bistream one."""
    return torch.cat([mean_logps(model.score(layout), layout) for layout in batch["layouts"]], dim=1)


_new_model = partial(option, group=NEW_MODEL_GROUP, at_least=1)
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


@dataclass
class Options(SpeechTokenOptions):
    bistream_prob: float = option(0.5, "Chance of the streaming layout, where a row allows it", at_least=0, at_most=1)
    lsm_weight: float = option(0.0, "Label smoothing, as upstream defines it", at_least=0, at_most=0.99)
    attention_dropout: float | None = option(None, "Default: the model's own", at_least=0, at_most=0.99)
    method: Literal["sft", "dpo"] = option("sft", "dpo also learns to prefer each row's speech to its rejected one")
    beta: float = option(0.01, "For dpo: how sharply the preference counts", at_least=0)

    hidden_size: int | None = _new_model(None, "Width of the decoder (default: 128)")
    num_hidden_layers: int | None = _new_model(None, "Depth of the decoder (default: 3)")
    num_attention_heads: int | None = _new_model(None, "Attention heads (default: 4)")
    codec_size: int | None = _new_model(None, "Codes of the built-in codec (default: 1024)", at_most=8192)
    speech_token_size: int | None = _new_model(None, "Number of codes, if the data brings tokens (default: 6561)")

    max_text_tokens: int = _filter(1000, "Leave out longer texts")
    min_text_tokens_per_second: float = _filter(0.0, "Leave out slower speech")
    max_text_tokens_per_second: float | None = _filter(None, "Leave out faster speech")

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
        if self.method == "dpo" and not self.model:
            raise UserError("--method dpo needs a trained --model, which is also its reference")
        if self.eval_sentences is None:
            self.eval_sentences = SCORED_SENTENCES if self.asr_model else 0


def open_start(options: Options) -> CosyVoiceFolder | None:
    """The model to start from, without its weights yet."""
    return CosyVoiceFolder.open(as_starting_model(options.model, options.eval_only)) if options.model else None


def new_model(options: Options, data: SpeechData) -> CosyVoiceFolder:
    assert options.hidden_size and options.num_hidden_layers and options.num_attention_heads
    assert options.speech_token_size
    codes = data.new_codec or options.speech_token_size
    return CosyVoiceFolder.new(options.hidden_size, options.num_hidden_layers, options.num_attention_heads, codes)


def build_model(source: CosyVoiceFolder, options: Options, compiles: bool) -> CosyVoiceLM:
    if options.attention_dropout is not None:
        source.config.backbone["attention_dropout"] = options.attention_dropout
    model = source.build_model()
    model.compiles_softmax = compiles
    if options.gradient_checkpointing:
        model.backbone.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def as_dpo(task: Task, source: CosyVoiceFolder, run: Run[Options]) -> Task:
    """The starting weights are the reference. They score every pair once, so no second model stays in memory."""
    options = run.options
    reference = run.on_main(source.fingerprint_weights)
    return replace(
        task,
        before_training=lambda setup: setup.add_column("reference", reference_logps, width=4, identity=reference),
        collate=PairCollator(source.config, options.bistream_prob),
        compute_loss=partial(compute_dpo_loss, smoothing=options.lsm_weight, beta=options.beta),
        loss_weights={"sft_loss": 1.0, "dpo_loss": 1.0},
        frozen_models={"model": reference},
    )


def main(run: Run[Options]) -> None:
    options = run.options
    start = run.fetch(lambda: open_start(options))
    whisper = fetch_whisper(run, options.asr_model)
    data = prepare_tokens(run, start, needs_rejected=options.method == "dpo")
    source = start or new_model(options, data)
    samples = SpeechSamples(run, source, data, whisper)  # previews, the word error rate, and sample.wav

    def export(weights: Weights, folder: Path) -> None:
        source.export(weights, folder)
        store_speakers(data.speakers, folder)
        if weights:
            samples.write_sample(weights, folder)

    task = Task(
        train=Split.of(data.train),
        eval=Split.of(data.eval),
        data_report=data.report,
        show_example=partial(show_tokens, text_tokenizer=source.text_tokenizer),
        collate=Collator(source.config, options.bistream_prob),
        build_model=lambda: build_model(source, options, run.compiles),
        compute_loss=partial(compute_loss, smoothing=options.lsm_weight),
        blocks=lambda model: model.backbone.layers,
        flops=source.skeleton().count_flops(),
        skeleton=source.skeleton,
        export=export,
        export_kit=partial(export, {}),
        preview=samples.preview if samples.can_speak else None,
        measure=samples.measure if options.eval_sentences else None,
        description=source.description,
    )
    train(run, as_dpo(task, source, run) if options.method == "dpo" else task)
    samples.point_to_sample()


if __name__ == "__main__":
    run_script(Options, main, __doc__)
