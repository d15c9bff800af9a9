"""ERNIE-SAT, GraphDoc and LineNet, each with made-up rows of any size through its real collator."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import Image

from data_prep.ernie_sat import masking
from data_prep.graphdoc.collator import Collator
from data_prep.linenet.collator import PaddingCollator
from data_prep.pictures import images
from modeling.ernie_sat import flops as ernie_sat_flops
from modeling.ernie_sat.config import ErnieSatConfig, Stack
from modeling.ernie_sat.folder import ErnieSatFolder
from modeling.ernie_sat.statistics import Statistics
from modeling.graphdoc import flops as graphdoc_flops
from modeling.graphdoc.config import FRAME, TERMS, GraphDocConfig
from modeling.graphdoc.heads import GraphDoc
from modeling.image_backbone import BackboneConfig
from modeling.linenet import flops as linenet_flops
from modeling.linenet.config import LineNetConfig
from modeling.linenet.model import LineNet
from scripts import train_ernie_sat, train_graphdoc, train_linenet


@dataclass
class Case:
    build_model: Callable
    make_row: Callable
    collate: Callable
    flops: Callable

    def batch(self, sizes):
        """A size is a row's number of phones, regions or segments."""
        generators = [np.random.default_rng([index, size]) for index, size in enumerate(sizes)]
        return self.collate(list(map(self.make_row, sizes, generators)), generators)


def ernie_sat(width=16, inner=24, blocks=2):
    stacks = Stack(blocks, 2, inner), Stack(blocks, 2, inner, convolution_kernel=31, attention_dropout=0.0)
    config = ErnieSatConfig(hidden_size=width, encoder=stacks[0], decoder=stacks[1], text_masking=True)
    config.set_dropout(0.0)
    source = ErnieSatFolder(config, ["<pad>", "<unk>", "a", "b", "<eos>"], Statistics(torch.ones(2, 80)))

    def make_row(phones, generator):
        durations = generator.integers(3, 8, phones).tolist()
        log_mel = generator.normal(size=(sum(durations), 80)).astype("<f4").tobytes()
        return {"durations": durations, "phones": generator.choice(["a", "b"], phones).tolist(), "log_mel": log_mel}

    collate = masking.Collator(source, masking.Masking(text=True))
    return Case(source.build_model, make_row, collate, partial(ernie_sat_flops.training_flops, config))


def graphdoc(backbone="resnet_tiny", stages=2, channels=8, width=16, layers=2, image_size=64, terms=TERMS):
    config = GraphDocConfig(["ngrams"], 12, width, layers, 2, 4 * width, neighbours=6, dropout=0.0)
    config.backbone = backbone and BackboneConfig(backbone, channels, stages)
    config.image_size = image_size
    config.terms = [term for term in terms if backbone or term != "mvm"]
    config.classes = ["a", "b"]

    def make_row(regions, generator):
        boxes = np.sort(generator.integers(FRAME + 1, size=(regions, 2, 2)), axis=1)
        pixels = generator.integers(256, size=(image_size, image_size, 3), dtype=np.uint8)
        return {
            "boxes": boxes.astype("<i2").tobytes(),
            "sentences": generator.normal(size=(regions, 12)).astype("<f2").tobytes(),
            "image": images.encode(Image.fromarray(pixels)) if backbone else None,
            "classes": ["b"],
        }

    return Case(partial(GraphDoc, config), make_row, Collator(config, 0.3, 0.3), graphdoc_flops.TrainingFlops(config))


def linenet(backbone=None, image_size=64, **settings):
    backbone = backbone or BackboneConfig("resnet_tiny", 8, 2)
    config = LineNetConfig(backbone, image_size, image_size, **{"dim_loi": 4, "dim_fc": 8, **settings})

    def make_row(segments, generator):
        pixels = generator.integers(256, size=(image_size, image_size, 3), dtype=np.uint8)
        return {"pixels": pixels, "segments": generator.random((segments, 2, 2))}

    return Case(partial(LineNet, config), make_row, PaddingCollator(config, []), linenet_flops.TrainingFlops(config))


def scripts_loss(model, batch):
    if isinstance(model, GraphDoc):
        return train_graphdoc.pretraining_loss(model, batch)
    script = train_linenet if isinstance(model, LineNet) else train_ernie_sat
    return script.compute_loss(model, batch)


def train_step(model, batch):
    sums = scripts_loss(model, batch)
    sum(value for name, value in sums.items() if "loss" in name).backward()
    return sums
