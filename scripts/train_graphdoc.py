"""Trains GraphDoc, which reads a page as a graph of its text regions: pre-training, labels, links or page classes.

The data are scans or PDFs with their OCR. Each region is a node, made of its box, a frozen sentence vector of its text
and, with a backbone, its pixels. A transformer lets each node read its nearest neighbours and one node for the page.

accelerate launch scripts/train_graphdoc.py        # a small model on the built-in forms
accelerate launch scripts/train_graphdoc.py --config recipes/graphdoc/small.yaml --train_data my_forms
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import trainyard.quick_imports

import torch

from data_prep.graphdoc.for_training import Augmentation, Collator, Units, log_classes, prepare_pages, show_page
from data_prep.prepared import PreparedData
from exporting.on_demand import as_starting_model
from modeling.graphdoc import (
    TERMS,
    AssessedPage,
    GraphDoc,
    GraphDocConfig,
    GraphDocFolder,
    TrainingFlops,
    assess_pages,
    classification_loss,
    link_loss,
    metrics_of,
    regression_loss,
    write_report,
)
from modeling.model_source import check_new_shape
from training.checkpoints.frozen_weights import check_unless_resuming, fingerprint_frozen
from training.options import NEW_MODEL_GROUP, TrainingOptions, option
from training.run import Run, run_script
from training.task import Batch, Split, Sums, Task
from training.train import train
from trainyard import UserError

logger = logging.getLogger(__name__)


def pretraining_loss(model: GraphDoc, batch: Batch) -> Sums:
    """Gives a sum for each term. The trainer divides it by the collator's count, and applies its weight."""
    sums = {}
    for term, (predicted, target) in model.pretraining_outputs(batch).items():
        if term in ("mlm", "mvm"):  # a hidden sentence vector, or hidden image features
            sums[f"{term}_loss"] = regression_loss(predicted, target)
        else:  # a sentence of the page, the page's class, or a cell of the grid
            sums[f"{term}_loss"] = classification_loss(predicted, target)
    return sums


def finetuning_loss(model: GraphDoc, batch: Batch) -> Sums:
    return score_logits(model(batch), batch["targets"])


def score_logits(logits: torch.Tensor, targets: torch.Tensor) -> Sums:
    """`logits` is [rows, classes] and `targets` is [rows]. A row is a node for `label`, and a page for `classify`."""
    return {
        "loss": classification_loss(logits, targets),
        "accuracy": (logits.argmax(1) == targets).sum(),
    }


def linking_loss(model: GraphDoc, batch: Batch) -> Sums:
    return score_links(*model.classes_and_links(batch), batch)


def score_links(class_logits: torch.Tensor, link_logits: torch.Tensor, batch: Batch) -> Sums:
    """`class_logits` is [nodes, classes], and `link_logits` is [nodes, candidates]."""
    sums = score_logits(class_logits, batch["targets"])
    return {
        "label_loss": sums["loss"],
        "link_loss": link_loss(link_logits, batch["is_link"], batch["link_candidates"] >= 0),
        "accuracy": sums["accuracy"],
    }


def assess(config: GraphDocConfig, model: GraphDoc, batch: Batch) -> tuple[Sums, list[AssessedPage]]:
    """Gives the loss, and what the model says of each page."""
    if config.task == "link":
        class_logits, link_logits = model.classes_and_links(batch)
        return score_links(class_logits, link_logits, batch), assess_pages(config, batch, class_logits, link_logits)
    class_logits = model(batch)
    return score_logits(class_logits, batch["targets"]), assess_pages(config, batch, class_logits, None)


_new_model = partial(option, group=NEW_MODEL_GROUP)
_reading = partial(option, group="model and data", sets_course=False)  # a resume compares the examples themselves
_pretraining = partial(option, group="pre-training", at_least=0)
NEW_MODEL = {
    "hidden_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 192,
    "neighbours": 16,
    "sentence_encoder": ["ngrams"],
    "backbone": "none",
    "backbone_weights": None,
    "fpn_channels": 32,
    "image_size": 512,
}
DEMO = {"num_train_epochs": 15.0, "global_batch_size": 8, "eval_ratio": 0.15, "eval_steps": 50}
EVALUATION_REPORT = "evaluation.json"
DESCRIPTIONS = {
    "pretrain": "A pre-trained GraphDoc encoder, to fine-tune with `train_graphdoc --model`.",
    "label": "A GraphDoc model that gives each text region of a page a class, with `label_documents`.",
    "link": "A GraphDoc model that labels the regions of a form and pairs keys with values, with `label_documents`.",
    "classify": "A GraphDoc model that gives each page a class, with `label_documents`.",
}


@dataclass
class Options(TrainingOptions):
    task: Literal["pretrain", "label", "classify", "link"] | None = option(
        None, "Default: a fine-tuned --model's, or label"
    )
    dropout: float | None = option(None, "Default: the model's own, or 0; published: 0.1", at_least=0, at_most=0.45)
    layout_jitter: float = option(0.0, "Stretch and shift the boxes by up to this share", at_least=0, at_most=0.5)
    sentence_dropout: float = option(0.0, "Chance of hiding a region's text in fine-tuning", at_least=0, at_most=0.9)
    ocr_language: str = _reading("eng", "Tesseract's, for pages without OCR")

    mlm_probability: float = _pretraining(0.15, "Chance that a region's text and pixels are hidden", at_most=1)
    mvm_probability: float = _pretraining(0.075, "Chance that only its pixels are, with --mvm_weight", at_most=1)
    mlm_weight: float = _pretraining(1.0, "Regress the hidden sentence vectors")
    mvm_weight: float = _pretraining(0.0, "Regress the hidden image features")
    lcl_weight: float = _pretraining(0.0, "Pick a hidden sentence among those of its page")
    dtc_weight: float = _pretraining(0.0, "Predict the page's class folder")
    bdp_weight: float = _pretraining(0.0, "Predict a box's cell in a 4x4 grid from its embedding")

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

    box_units: Units | None = _reading(None, "Of the boxes in label files; default: pixels, checked against the page")
    pdf_dpi: int | None = _reading(None, "Pixels per inch of a PDF's pages (default: 200)", at_least=18, at_most=1200)

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults: dict[str, Any] = {"warmup_ratio": 0.1}
        if "model" not in given:
            defaults |= {**NEW_MODEL, "learning_rate": 1e-3}
            if not given.get("train_data"):
                defaults |= DEMO
        return defaults

    @classmethod
    def unused_with(cls, values: Mapping[str, Any]) -> set[str]:
        unused = super().unused_with(values)
        if values["task"] != "pretrain":
            unused |= cls.options_in("pre-training")
        return unused

    def __post_init__(self) -> None:
        super().__post_init__()
        check_new_shape(self.model, {name: getattr(self, name) or None for name in NEW_MODEL})
        if self.backbone_weights and self.backbone == "none":
            raise UserError("--backbone_weights needs a --backbone")
        if self.task == "pretrain" and not self.term_weights:
            raise UserError("--task pretrain needs a term whose weight is above 0")

    @property
    def term_weights(self) -> dict[str, float]:
        """The pre-training terms that are switched on, with their weights."""
        weights = {term: getattr(self, f"{term}_weight") for term in TERMS}
        return {term: weight for term, weight in weights.items() if weight}


def open_source(options: Any) -> GraphDocFolder:
    """Opens --model, or describes a new model. No weights are loaded yet."""
    if options.model:
        return GraphDocFolder.open(as_starting_model(options.model, options.eval_only))
    config = GraphDocConfig(
        sentence_encoders=options.sentence_encoder or ["ngrams"],
        sentence_size=0,  # known once the data is prepared
        hidden_size=options.hidden_size,
        layers=options.num_hidden_layers,
        heads=options.num_attention_heads,
        intermediate_size=options.intermediate_size,
        neighbours=options.neighbours,
        dropout=0.0,
        image_size=options.image_size,
    )
    return GraphDocFolder.new(config, options.backbone, options.fpn_channels, options.backbone_weights)


def choose_task(options: Options, config: GraphDocConfig) -> str:
    if options.task:
        task = str(options.task)
    elif options.eval_only or config.task != "pretrain":
        task = config.task
    else:
        task = "label"

    if options.eval_only and task != config.task:
        raise UserError(f"--model was trained for --task {config.task}, so it cannot be evaluated on {task}")
    if task == "pretrain" and options.mvm_weight and not config.backbone:
        raise UserError("--mvm_weight needs a model with a --backbone")
    terms_without_head = set(options.term_weights) - set(config.terms)
    if task == "pretrain" and options.eval_only and terms_without_head:
        raise UserError(f"--model has no head for --{min(terms_without_head)}_weight")
    return task


def complete_config(source: GraphDocFolder, options: Options, task: str, data: PreparedData) -> None:
    """Fills in what the task and the data decide: the heads, the classes and the size of a sentence vector."""
    config = source.config
    source.set_task(task, [] if options.eval_only else data.report["classes"])
    config.sentence_size = data.report["sentence_size"]
    config.terms = list(options.term_weights)
    if options.dropout is not None:
        config.dropout = options.dropout
    log_classes(config.classes, not source.keeps_classifier, data)


def build_model(source: GraphDocFolder, options: Options) -> GraphDoc:
    model = source.build_model()
    if options.gradient_checkpointing:
        model.recompute_layers()
    return model


def main(run: Run[Options]) -> None:
    options = run.options
    source = run.fetch(lambda: open_source(options))
    check_unless_resuming(run, source.check_backbone_weights)
    config = source.config
    task_name = choose_task(options, config)

    data = PreparedData.open(run.prepare(lambda: prepare_pages(options, config, task_name)))
    complete_config(source, options, task_name, data)

    if task_name == "pretrain":
        compute_loss = pretraining_loss
        loss_weights = {f"{term}_loss": weight for term, weight in options.term_weights.items()}
    elif task_name == "link":
        compute_loss = linking_loss
        loss_weights = {"label_loss": 1.0, "link_loss": 1.0}
    else:
        compute_loss = finetuning_loss
        loss_weights = {"loss": 1.0}

    def score(pages: Sequence[AssessedPage]) -> dict[str, float]:
        if run.world.is_main:
            write_report(run.path / EVALUATION_REPORT, pages, task_name)
        return metrics_of(pages, task_name)

    task = Task(
        train=Split.of(data.train),
        eval=Split.of(data.eval),
        data_report=data.report,
        augment=Augmentation(options.layout_jitter, options.sentence_dropout),
        collate=Collator(config, options.mlm_probability, options.mvm_probability),
        build_model=partial(build_model, source, options),
        compute_loss=compute_loss,
        loss_weights=loss_weights,
        throughput_unit="samples",
        show_example=partial(show_page, config.classes),
        blocks=GraphDoc.blocks,
        flops=TrainingFlops(config),
        skeleton=source.skeleton,
        frozen_models=fingerprint_frozen(run, source.frozen_files()),
        export=source.export,
        export_kit=source.export_kit,
        description=DESCRIPTIONS[task_name],
    )
    if task_name != "pretrain":
        task.assess = partial(assess, config)
        task.score = score
    train(run, task)
    if (run.path / EVALUATION_REPORT).exists():
        logger.info("The last evaluation's confusion matrix and errors are in %s", run.path / EVALUATION_REPORT)


if __name__ == "__main__":
    run_script(Options, main, __doc__)
