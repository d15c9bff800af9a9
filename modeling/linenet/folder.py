"""A model as it is opened from `final/` and exported."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from modeling import exported
from modeling.backbone_weights import locate_weights
from modeling.image_backbone import BackboneConfig, check_imagenet_file
from modeling.linenet.config import Detection, LineNetConfig, Sampling
from modeling.linenet.model import LineNet
from modeling.model_source import find_model

FORMAT_VERSION = 1
MODEL_TYPE = "trainyard_linenet"
_PARTS = {"backbone": BackboneConfig, "sampling": Sampling, "detection": Detection}


@dataclass
class LineNetFolder:
    """Everything but the weights, which are only read by `build_model`."""

    config: LineNetConfig
    weights_file: Path | None = None
    imagenet_file: Path | None = None

    @classmethod
    def open(cls, name: str | Path) -> "LineNetFolder":
        folder = find_model(name, [exported.CONFIG, exported.WEIGHTS])
        stored = exported.read_config(folder, MODEL_TYPE, FORMAT_VERSION)
        with exported.explained_damage(folder):
            config = LineNetConfig(**stored | {name: part(**stored[name]) for name, part in _PARTS.items()})
        return cls(config, folder / exported.WEIGHTS)

    @classmethod
    def new(cls, backbone: Any, channels: int, stages: int, imagenet: str | None) -> "LineNetFolder":
        """A model that is not trained yet. Its ImageNet weights are fetched, but not loaded."""
        imagenet_file = locate_weights(imagenet) if imagenet else None
        config = LineNetConfig(BackboneConfig(backbone, channels, stages, pretrained=imagenet_file is not None))
        return cls(config, imagenet_file=imagenet_file)

    def check_backbone_weights(self) -> None:
        """Refuses ImageNet weights that belong to another network, without loading them."""
        if self.imagenet_file:
            check_imagenet_file(self.config.backbone, self.imagenet_file)

    def build_model(self) -> LineNet:
        model = LineNet(self.config)
        if self.weights_file:
            exported.load_weights(model, exported.read_weights(self.weights_file), ("boxes.",))
        elif self.imagenet_file:
            model.backbone.load_imagenet(self.imagenet_file)
        return model

    def skeleton(self) -> LineNet:
        """The model without weights, on the meta device."""
        with torch.device("meta"):
            return LineNet(self.config)

    def frozen_files(self) -> dict[str, list[Path]]:
        """By the option that names them, the files that a resumed run reads again, since no checkpoint holds them."""
        if not self.config.backbone.has_frozen_weights:
            return {}
        if self.weights_file:
            return {"model": [self.weights_file]}
        return {"backbone_weights": [self.imagenet_file]} if self.imagenet_file else {}

    def export_kit(self, folder: Path) -> None:
        has_frozen = self.config.backbone.has_frozen_weights
        self.export(exported.frozen_parameters(self.build_model) if has_frozen else {}, folder)

    def export(self, weights: Mapping[str, torch.Tensor], folder: Path) -> None:
        exported.write(folder, MODEL_TYPE, FORMAT_VERSION, asdict(self.config), weights)
