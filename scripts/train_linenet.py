"""Trains LineNet, which finds the junctions in an image and the straight segments between them.

The data are images with labelled segments. As in L-CNN, a ResNet with a feature pyramid gives maps of junctions and of
lines. A verifier then pools features along each candidate, a pair of junctions, and says whether it is a segment.

accelerate launch scripts/train_linenet.py        # a small model on the built-in scenes
accelerate launch scripts/train_linenet.py --config recipes/linenet/small.yaml --train_data my_images
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal

import trainyard.quick_imports

from data_prep.linenet.for_training import (
    Augmentation,
    PaddingCollator,
    Units,
    prepare_images,
    show_image,
    translate_wireframe_config,
)
from data_prep.prepared import PreparedData
from exporting.on_demand import as_starting_model
from inference.line_previews import draw_detections
from modeling.linenet import (
    BOX_TERMS,
    LineNet,
    LineNetConfig,
    LineNetFolder,
    Prediction,
    TrainingFlops,
    candidate_losses,
    check_box_branch_can_run,
    heatmap_loss,
    match_detections,
    offset_loss,
    wireframe_scores,
)
from training.checkpoints.frozen_weights import check_unless_resuming, fingerprint_frozen
from training.options import NEW_MODEL_GROUP, TrainingOptions, option
from training.run import Run, run_script
from training.task import Batch, Split, Sums, Task
from training.train import train
from trainyard import UserError


def wireframe_loss(model: LineNet, batch: Batch, prediction: Prediction) -> Sums:
    """Each term is a sum over images. The trainer divides it by their number, and applies its weight."""
    candidates, logits = model.verify_sample(prediction, batch)  # [images, slots]
    sums = {
        "jmap_loss": heatmap_loss(prediction.junction_logits, batch["junction_maps"]),
        "lmap_loss": heatmap_loss(prediction.line_logits, batch["line_maps"]),
        "joff_loss": offset_loss(prediction.offsets, batch["offsets"], batch["junction_maps"]),
    }
    sums |= candidate_losses(logits, candidates.is_true, candidates.is_real)  # lpos_loss and lneg_loss
    if model.boxes:
        sums |= model.boxes(prediction.levels, batch)  # Faster R-CNN's four losses
    return sums


def compute_loss(model: LineNet, batch: Batch) -> Sums:
    return wireframe_loss(model, batch, model(batch["images"]))


def assess(model: LineNet, batch: Batch) -> tuple[Sums, list[Any]]:
    """Gives the loss, and for each image how its detected segments and junctions match the true ones."""
    prediction = model(batch["images"])
    matches = match_detections(model, prediction, batch["labelled"])
    return wireframe_loss(model, batch, prediction), matches


_augmentation = partial(option, group="augmentation")
_weight = partial(option, group="loss weights", at_least=0)
_sampling = partial(option, None, group="candidates (default: the model's own)", at_least=0)
_new_model = partial(option, None, group=NEW_MODEL_GROUP)
NEW_MODEL = {
    "backbone": "resnet_tiny",
    "backbone_stages": 4,
    "fpn_channels": 32,
    "dim_loi": 32,
    "dim_fc": 128,
    "n_pts0": 32,
    "n_pts1": 8,
    "use_cood": 0.0,
    "use_slop": 0.0,
}
DEMO = {
    "image_width": 192,
    "image_height": 144,
    "global_batch_size": 4,
    "num_train_epochs": 10.0,
    "learning_rate": 4e-3,
    "n_dyn_othr": 100,
    "eval_ratio": 0.1,
    "eval_steps": 200,
}
_FOR_OWN_DATA = {"global_batch_size": 4, "learning_rate": 1e-3, "num_train_epochs": 24.0}


@dataclass
class Options(TrainingOptions):
    box_branch: bool | None = option(None, "Add Faster R-CNN's heads and losses; default: as --model, or false")
    image_width: int | None = option(None, "Default: the model's own, or 512", at_least=32, at_most=4096)
    image_height: int | None = option(None, "Images are stretched to this size", at_least=32, at_most=4096)

    flips: Literal["none", "horizontal", "both"] = _augmentation("both", "Mirror images at random")
    zoom: float = _augmentation(0.0, "Crop away up to this share of each side's length", at_least=0, at_most=0.9)
    color_jitter: float = _augmentation(0.0, "Vary gamma, contrast and tint by this share", at_least=0, at_most=1)

    jmap_weight: float = _weight(8.0, "Which cells hold a junction")
    lmap_weight: float = _weight(0.5, "Which cells a segment crosses; pruning relies on it")
    joff_weight: float = _weight(0.25, "Where a junction is in its cell")
    lpos_weight: float = _weight(1.0, "The verifier, on true candidates")
    lneg_weight: float = _weight(1.0, "The verifier, on false candidates")

    n_stc_posl: int | None = _sampling("True segments from the labels (300)")
    n_stc_negl: int | None = _sampling("Hard negatives from the labels (40)")
    n_dyn_posl: int | None = _sampling("True pairs of found junctions (300)")
    n_dyn_negl: int | None = _sampling("Hard negatives among those pairs (80)")
    n_dyn_othr: int | None = _sampling("Other pairs (600)")
    n_dyn_junc: int | None = _sampling("Most junctions in an image (300)", at_least=2, at_most=2000)
    eval_junc_thres: float | None = _sampling("Least score of a junction in detection (0.008)", at_most=1)
    verified_pairs: int | None = _sampling("Pairs that detection keeps for the verifier; 0: all (3000)")
    n_out_line: int | None = _sampling("Most segments in a result (2500)", at_least=1, at_most=10_000)

    backbone: Literal["resnet_tiny", "resnet18", "resnet34", "resnet50"] | None = _new_model("Default: resnet_tiny")
    backbone_weights: str | None = _new_model("timm's weights for it: a hub id or safetensors file", is_path=True)
    backbone_stages: int | None = _new_model("Of its four (default: 4)", at_least=2, at_most=4)
    fpn_channels: int | None = _new_model("Width of the feature map (default: 32)", at_least=1)
    dim_loi: int | None = _new_model("Channels that are pooled along a line (default: 32)", at_least=1)
    dim_fc: int | None = _new_model("Width of the verifier and the box head (default: 128)", at_least=1)
    n_pts0: int | None = _new_model("Points along a line (default: 32)", at_least=2, at_most=512)
    n_pts1: int | None = _new_model("Bins that they are pooled into (default: 8)", at_least=1)
    use_cood: float | None = _new_model("1 shows the verifier a candidate's ends (default: 0)")
    use_slop: float | None = _new_model("1 shows it the direction (default: 0)")

    segment_units: Units | None = option(
        None,
        "Of the segments in JSON labels; default: pixels, checked against the image",
        group="model and data",
        sets_course=False,  # a resume compares the examples themselves
    )

    translate_config = staticmethod(translate_wireframe_config)

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        if "model" in given:
            return {"warmup_ratio": 0.05}
        schedule = _FOR_OWN_DATA if given.get("train_data") else DEMO
        return {**NEW_MODEL, **schedule, "warmup_ratio": 0.05}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model and self.backbone_weights:
            raise UserError("--backbone_weights starts a new model, so it cannot go with --model")
        if self.n_pts0 and self.n_pts1 and self.n_pts0 % self.n_pts1:
            raise UserError("--n_pts0 must be a multiple of --n_pts1")

    @property
    def loss_weights(self) -> dict[str, float]:
        return {f"{term}_loss": getattr(self, f"{term}_weight") for term in ("jmap", "lmap", "joff", "lpos", "lneg")}


def open_source(options: Any) -> LineNetFolder:
    """Opens --model, or describes a new model. No weights are loaded yet."""
    if options.model:
        source = LineNetFolder.open(as_starting_model(options.model, options.eval_only))
        _check_fits_model(options, source.config)
    else:
        source = LineNetFolder.new(
            options.backbone, options.fpn_channels, options.backbone_stages, options.backbone_weights
        )

    # An option that has a value replaces the model's setting of the same name.
    for settings in (source.config, source.config.sampling, source.config.detection):
        for field in fields(settings):
            value = getattr(options, field.name, None)
            if value is not None and field.name != "backbone":
                setattr(settings, field.name, value)
    return source


def _check_fits_model(options: Options, config: LineNetConfig) -> None:
    stored = {
        **vars(config),
        "backbone": config.backbone.kind,
        "backbone_stages": config.backbone.stages,
        "fpn_channels": config.backbone.channels,
    }
    for name in NEW_MODEL:
        if getattr(options, name) not in (None, stored[name]):
            raise UserError(f"--{name} shapes a new model, and that of --model is {stored[name]}")
    if options.eval_only and options.box_branch and not config.box_branch:
        raise UserError("--model has no box branch to evaluate")


def build_model(source: LineNetFolder, options: Options) -> LineNet:
    model = source.build_model()
    model.backbone.recompute = options.gradient_checkpointing
    return model


def main(run: Run[Options]) -> None:
    options = run.options
    source = run.fetch(lambda: open_source(options))
    check_unless_resuming(run, source.check_backbone_weights)
    config = source.config
    if config.box_branch:
        check_box_branch_can_run(run.world.device)

    data = PreparedData.open(run.prepare(lambda: prepare_images(options, config)))

    loss_weights = options.loss_weights
    if config.box_branch:
        loss_weights |= dict.fromkeys(BOX_TERMS, 1.0)

    task = Task(
        train=Split.of(data.train),
        eval=Split.of(data.eval),
        data_report=data.report,
        augment=Augmentation(config, options.flips, options.zoom, options.color_jitter),
        collate=PaddingCollator(config, list(loss_weights)),
        build_model=partial(build_model, source, options),
        compute_loss=compute_loss,
        loss_weights=loss_weights,
        throughput_unit="samples",
        assess=assess,
        score=wireframe_scores,
        preview=partial(draw_detections, config, data.eval.rows) if data.eval else None,
        show_example=show_image,
        blocks=LineNet.blocks,
        flops=TrainingFlops(config),
        skeleton=source.skeleton,
        frozen_models=fingerprint_frozen(run, source.frozen_files()),
        export=source.export,
        export_kit=source.export_kit,
        description="A LineNet model that finds junctions and line segments in images, with `detect_lines`.",
    )
    train(run, task)


if __name__ == "__main__":
    run_script(Options, main, __doc__)
