"""Trains GraphDoc, which reads a page as a graph of its text regions: pre-training, region labels, or page classes.

accelerate launch scripts/train_graphdoc.py        # a small model on the built-in forms
accelerate launch scripts/train_graphdoc.py --config recipes/graphdoc/small.yaml --train_data my_forms
"""

import itertools
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import trainyard.quick_imports

from data_prep.graphdoc.collator import Augmentation, Collator
from data_prep.graphdoc.prepare import DataSettings, prepare
from data_prep.graphdoc.sample import sample_folder
from data_prep.prepared import PreparedData
from modeling.graphdoc.config import TERMS, GraphDocConfig
from modeling.graphdoc.folder import ModelFolder
from modeling.graphdoc.heads import GraphDoc
from modeling.graphdoc.metrics import entity_scores
from modeling.graphdoc.sentences import NGRAMS, locate_encoder
from modeling.image_backbone import BackboneConfig, locate_weights
from modeling.model_source import check_new_shape
from training.command_line import option
from training.options import NEW_MODEL_GROUP, TrainingOptions
from training.run import Run, run_script
from training.task import Batch, Split, Sums, Task
from training.train import train
from trainyard.errors import UserError

logger = logging.getLogger(__name__)
_new_model = partial(option, group=NEW_MODEL_GROUP)
_pretraining = partial(option, group="pre-training", at_least=0)
NEW_MODEL = {
    "hidden_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 192,
    "neighbours": 16,
    "sentence_encoder": [NGRAMS],
    "backbone": "none",
    "backbone_weights": None,
    "fpn_channels": 32,
    "image_size": 512,
}
DEMO = {"num_train_epochs": 15.0, "global_batch_size": 8, "eval_ratio": 0.15, "logging_steps": 20, "eval_steps": 50}
DESCRIPTIONS = {
    "pretrain": "A pre-trained GraphDoc encoder, to fine-tune with `train_graphdoc --model`.",
    "label": "A GraphDoc model that gives each text region of a page a class, with `label_documents`.",
    "classify": "A GraphDoc model that gives each page a class, with `label_documents`.",
}


@dataclass
class Options(TrainingOptions):
    task: Literal["pretrain", "label", "classify"] | None = option(None, "Default: a fine-tuned --model's, or label")
    dropout: float | None = option(None, "Default: the model's own, or 0; published: 0.1", at_least=0, at_most=0.45)
    layout_jitter: float = option(0.0, "Stretch and shift the layout by up to this share", at_least=0, at_most=0.5)
    sentence_dropout: float = option(0.0, "Chance of hiding a region's text in fine-tuning", at_least=0, at_most=0.9)
    ocr_language: str = option("eng", "Tesseract's, for pages without OCR", group="model and data", sets_course=False)

    mlm_probability: float = _pretraining(0.15, "Chance that a region's text and pixels are hidden", at_most=1)
    mvm_probability: float = _pretraining(0.075, "Chance that only its pixels are, with --mvm_weight", at_most=1)
    mlm_weight: float = _pretraining(1.0, "Regress the hidden sentence vectors")
    mvm_weight: float = _pretraining(0.0, "Regress the hidden image features")
    lcl_weight: float = _pretraining(0.0, "Pick a hidden sentence among those of its page")
    dtc_weight: float = _pretraining(0.0, "Predict the page's class folder")
    bdp_weight: float = _pretraining(0.0, "Predict a box's cell in a 4x4 grid from its layout embedding")

    hidden_size: int | None = _new_model(None, "Width (default: 96)", at_least=1)
    num_hidden_layers: int | None = _new_model(None, "Graph layers (default: 2)", at_least=1)
    num_attention_heads: int | None = _new_model(None, "Attention heads (default: 4)", at_least=1)
    intermediate_size: int | None = _new_model(None, "Width of the feed-forward layers (default: 192)", at_least=1)
    neighbours: int | None = _new_model(None, "Nodes that a region reads (default: 16)", at_least=2)
    sentence_encoder: list[str] = _new_model([], "Hub ids, folders or ngrams (default), side by side", is_path=True)
    backbone: Literal["none", "resnet_tiny", "resnet18", "resnet34", "resnet50", "swin_t"] | None = _new_model(
        None, "What reads the pixels (default: none)"
    )
    backbone_weights: str | None = _new_model(None, "timm's weights for it: a hub id or safetensors file", is_path=True)
    fpn_channels: int | None = _new_model(None, "Width of its feature map (default: 32)", at_least=1)
    image_size: int | None = _new_model(None, "Pages are stretched to this (default: 512)", at_least=32, at_most=4096)

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        if "model" in given:
            return {"warmup_ratio": 0.1}
        return {**NEW_MODEL, "learning_rate": 1e-3, "warmup_ratio": 0.1, **({} if given.get("train_data") else DEMO)}

    @classmethod
    def unused_with(cls, values: Mapping[str, Any]) -> set[str]:
        return super().unused_with(values) | (set() if values["task"] == "pretrain" else cls.options_in("pre-training"))

    def __post_init__(self) -> None:
        super().__post_init__()
        check_new_shape(self.model, {name: getattr(self, name) or None for name in NEW_MODEL})
        if self.backbone_weights and self.backbone == "none":
            raise UserError("--backbone_weights needs a --backbone")
        if self.task == "pretrain" and not self.term_weights:
            raise UserError("--task pretrain needs a term whose weight is above 0")

    @property
    def term_weights(self) -> dict[str, float]:
        return {term: weight for term in TERMS if (weight := getattr(self, f"{term}_weight"))}


def open_source(options: Any) -> ModelFolder:
    if options.model:
        return ModelFolder.open(options.model)
    encoders = [locate_encoder(name) for name in options.sentence_encoder or [NGRAMS]]
    shape = (options.hidden_size, options.num_hidden_layers, options.num_attention_heads, options.intermediate_size)
    config = GraphDocConfig(encoders, 0, *shape, options.neighbours, dropout=0.0, image_size=options.image_size)
    if options.backbone != "none":
        config.backbone = BackboneConfig(
            options.backbone, options.fpn_channels, pretrained=bool(options.backbone_weights)
        )
    return ModelFolder(config, imagenet_file=options.backbone_weights and locate_weights(options.backbone_weights))


def choose_task(options: Options, config: GraphDocConfig) -> str:
    keeps_own = options.eval_only or config.task != "pretrain"
    task = options.task or (config.task if keeps_own else "label")
    if options.eval_only and task != config.task:
        raise UserError(f"--model was trained for --task {config.task}, so it cannot be evaluated on {task}")
    if task == "pretrain" and options.mvm_weight and not config.backbone:
        raise UserError("--mvm_weight needs a model with a --backbone")
    if task == "pretrain" and options.eval_only and (lacking := set(options.term_weights) - set(config.terms)):
        raise UserError(f"--model has no head for --{min(lacking)}_weight")
    return task


def data_settings(options: Options, config: GraphDocConfig, task: str) -> DataSettings:
    classes_of = {"label": "regions", "classify": "pages", "pretrain": "pages" if options.dtc_weight else None}[task]
    return DataSettings.from_options(
        options,
        partial(sample_folder, options.cache_dir),
        sentence_encoders=config.sentence_encoders,
        classes_of=classes_of,
        image_size=config.image_size if config.backbone else None,
        ocr_language=options.ocr_language,
    )


def build_model(source: ModelFolder, options: Options) -> GraphDoc:
    model = source.build_model()
    if options.gradient_checkpointing:
        model.recompute_layers()
    return model


def assess_labels(classes: list[str], model: GraphDoc, batch: Batch) -> tuple[Sums, list[Any]]:
    sums, choices = model.losses_and_choices(batch)
    by_page = zip(batch["classes"], choices.cpu().split(batch["sizes"]), strict=True)
    return sums, [
        [*zip(true, (classes[index] for index in chosen[1:].tolist()), strict=True)] for true, chosen in by_page
    ]


def main(run: Run[Options]) -> None:
    options = run.options
    source = run.fetch(lambda: open_source(options))
    config, task_name = source.config, choose_task(options, source.config)
    workers = options.preprocessing_num_workers
    data = PreparedData.open(
        run.prepare(lambda: prepare(data_settings(options, config, task_name), options.cache_dir, workers))
    )

    source.set_task(task_name, [] if options.eval_only else data.report["classes"])
    if config.classes:
        logger.info("%s classes: %s", "The model's" if source.keeps_classifier else "New", ", ".join(config.classes))
    if data.eval and (unknown := {name for names in data.eval.rows["classes"] for name in names} - {*config.classes}):
        logger.warning(
            "These classes are only in the evaluation data, and count as missed: %s", ", ".join(sorted(unknown))
        )
    config.sentence_size, config.terms = data.report["sentence_size"], [*options.term_weights]
    config.dropout = config.dropout if options.dropout is None else options.dropout
    pretraining_weights = {f"{term}_loss": weight for term, weight in options.term_weights.items()}

    task = Task(
        train=Split.of(data.train),
        eval=Split.of(data.eval),
        data_report=data.report,
        augment=Augmentation(options.layout_jitter, options.sentence_dropout),
        collate=Collator(config, options.mlm_probability, options.mvm_probability),
        build_model=partial(build_model, source, options),
        compute_loss=GraphDoc.losses,
        loss_weights=pretraining_weights if task_name == "pretrain" else {"loss": 1.0},
        throughput_unit="samples",
        export=source.export,
        description=DESCRIPTIONS[task_name],
    )
    if task_name == "label":
        task.assess = partial(assess_labels, config.classes)
        task.score = lambda pages: entity_scores(itertools.chain(*pages))
    train(run, task)


if __name__ == "__main__":
    run_script(Options, main, __doc__)
