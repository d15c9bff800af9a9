"""Adds `model.onnx` to the folder of a LineNet or GraphDoc model."""

import importlib.util
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from exporting.onnx.graphdoc import GraphDocGraph
from exporting.onnx.linenet import LineNetGraph
from modeling import exported
from modeling.graphdoc import folder as graphdoc
from modeling.linenet import folder as linenet
from trainyard.errors import UserError

FILE_NAME = "model.onnx"
_OPSET = 20
_IMAGE_AXES = {0: "height", 1: "width"}


def convert_to_onnx(folder: Path) -> None:
    if not importlib.util.find_spec("onnxscript"):
        raise UserError("--format onnx needs onnxscript (the `onnx` extra): pip install onnxscript")
    image = torch.zeros(97, 131, 3, dtype=torch.uint8)  # Any size serves that is not mistaken for a fixed one.
    if exported.holds(folder, linenet.MODEL_TYPE):
        lines = linenet.LineNetFolder.open(folder)
        lines.config.box_branch = False
        graph = LineNetGraph(lines.build_model())
        _write(graph, {"image": (image, _IMAGE_AXES)}, ["segments", "scores"], {}, folder)
    elif exported.holds(folder, graphdoc.MODEL_TYPE):
        source = graphdoc.GraphDocFolder.open(folder)
        config = source.config
        if config.task == "pretrain":
            raise UserError("--model is only pre-trained, so it has no result to export. Fine-tune it first")
        inputs = {
            "image": (image, _IMAGE_AXES),
            "boxes": (torch.zeros(7, 4), {0: "regions"}),
            "sentences": (torch.zeros(7, config.sentence_size), {0: "regions"}),
        }
        outputs = ["probabilities", "keys", "link_probabilities"] if config.task == "link" else ["probabilities"]
        metadata = {"classes": json.dumps(config.classes), "task": config.task}
        _write(GraphDocGraph(source.build_model(), config), inputs, outputs, metadata, folder)
    else:
        raise UserError("--format onnx is for LineNet and GraphDoc models")


def _stable_sort(values: Any, stable: bool | None = None, dim: int = -1, descending: bool = False) -> Any:
    """torch has no translation for this. ONNX defines its TopK to keep equal values in their order."""
    from onnxscript import opset20

    axis: Any = opset20.Constant(value_ints=[dim])
    length = opset20.Gather(opset20.Shape(values), axis)
    return opset20.TopK(values, length, axis=dim, largest=descending)


def _write(
    graph: nn.Module,
    inputs: dict[str, tuple[torch.Tensor, dict[int, str]]],
    outputs: list[str],
    metadata: dict[str, str],
    folder: Path,
) -> None:
    """`inputs` holds an example of each, and the names of its free axes."""
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):  # They speak of their own workings.
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            graph.eval(),
            tuple(example for example, _ in inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=[axes for _, axes in inputs.values()],
            custom_translation_table={torch.ops.aten.sort.stable: _stable_sort},
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with this machine's paths.
    program.model.metadata_props.update(metadata)
    program.save(folder / FILE_NAME)
