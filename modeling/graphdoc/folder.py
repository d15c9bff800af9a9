"""A model with its sentence encoders, as it is opened from `final/` and exported."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from modeling import exported
from modeling.backbone_weights import locate_weights
from modeling.graphdoc.config import REGION_TASKS, GraphDocConfig
from modeling.graphdoc.heads import GraphDoc
from modeling.graphdoc.sentences import NGRAMS, copy_encoder, encoder_files, locate_encoder
from modeling.image_backbone import BackboneConfig, check_imagenet_file
from modeling.model_source import find_model

FORMAT_VERSION = 1
MODEL_TYPE = "trainyard_graphdoc"
_ENCODER_FOLDER = "sentence_encoder_{}"


@dataclass
class GraphDocFolder:
    """Everything but the weights, which are only read by `build_model`."""

    config: GraphDocConfig
    weights_file: Path | None = None
    imagenet_file: Path | None = None
    keeps_classifier: bool = True

    @classmethod
    def open(cls, name: str | Path) -> "GraphDocFolder":
        folder = find_model(name, [exported.CONFIG, exported.WEIGHTS, _ENCODER_FOLDER.format("*")])
        stored = exported.read_config(folder, MODEL_TYPE, FORMAT_VERSION)
        with exported.explained_damage(folder):
            stored["backbone"] = stored["backbone"] and BackboneConfig(**stored["backbone"])
            config = GraphDocConfig(**stored)
        config.sentence_encoders = [each if each == NGRAMS else str(folder / each) for each in config.sentence_encoders]
        return cls(config, folder / exported.WEIGHTS)

    @classmethod
    def new(cls, config: GraphDocConfig, backbone: Any, channels: int, imagenet: str | None) -> "GraphDocFolder":
        """A model that is not trained yet. Its sentence encoders and ImageNet weights are fetched, but not loaded."""
        imagenet_file = locate_weights(imagenet) if imagenet else None
        config = replace(config, sentence_encoders=[locate_encoder(name) for name in config.sentence_encoders])
        if backbone != "none":
            config.backbone = BackboneConfig(backbone, channels, pretrained=imagenet_file is not None)
        return cls(config, imagenet_file=imagenet_file)

    def set_task(self, task: str, classes: list[str]) -> None:
        """The stored classifier is kept if it knows all the classes."""
        classifies_the_same = task == self.config.task or {task, self.config.task} == set(REGION_TASKS)
        self.keeps_classifier = classifies_the_same and set(classes) <= set(self.config.classes)
        self.config.task = task
        if not self.keeps_classifier:
            self.config.classes = classes

    def check_backbone_weights(self) -> None:
        """Refuses ImageNet weights that belong to another network, without loading them."""
        if self.config.backbone and self.imagenet_file:
            check_imagenet_file(self.config.backbone, self.imagenet_file)

    def build_model(self) -> GraphDoc:
        model = GraphDoc(self.config)
        if self.weights_file:
            dropped = () if self.keeps_classifier else ("heads.label.", "heads.link.", "heads.classify.", "heads.dtc.")
            weights = exported.read_weights(self.weights_file)
            kept = {name: weights[name] for name in weights if not name.startswith(dropped)}
            exported.load_weights(model, kept, ("heads.",))
        elif self.imagenet_file and model.encoder.backbone:
            model.encoder.backbone.load_imagenet(self.imagenet_file)
        return model

    def skeleton(self) -> GraphDoc:
        """The model without weights, on the meta device."""
        with torch.device("meta"):
            return GraphDoc(self.config)

    def frozen_files(self) -> dict[str, list[Path]]:
        """By the option that names them, the files that a resumed run reads again, since no checkpoint holds them."""
        folders = [Path(name) for name in self.config.sentence_encoders if name != NGRAMS]
        encoders = [file for folder in folders for file in encoder_files(folder)]
        weights = self.weights_file or self.imagenet_file
        backbone = [weights] if weights and self.config.backbone and self.config.backbone.has_frozen_weights else []
        if self.weights_file:
            by_option = {"model": encoders + backbone}
        else:
            by_option = {"sentence_encoder": encoders, "backbone_weights": backbone}
        return {name: files for name, files in by_option.items() if files}

    def export_kit(self, folder: Path) -> None:
        has_frozen = self.config.backbone and self.config.backbone.has_frozen_weights
        self.export(exported.frozen_parameters(self.build_model) if has_frozen else {}, folder)

    def export(self, weights: Mapping[str, torch.Tensor], folder: Path) -> None:
        """With copies of the encoders, since other vectors would mean nothing to the model."""
        names = []
        for index, name in enumerate(self.config.sentence_encoders):
            names.append(name if name == NGRAMS else _ENCODER_FOLDER.format(index))
            if name != NGRAMS:
                copy_encoder(Path(name), folder / names[-1])
        exported.write(
            folder, MODEL_TYPE, FORMAT_VERSION, asdict(replace(self.config, sentence_encoders=names)), weights
        )
