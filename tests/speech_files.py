"""Small speech corpora and a stand-in for the official speech tokenizer."""

import json
import shutil

import numpy as np
import onnx
import soundfile
from onnx import TensorProto, helper, numpy_helper

from tests.launching import GOLDEN

TEXTS = ['Say "hello", please.', "Zwölf Boxkämpfer; 你好", "007", "the last one"]


def tone(hertz, seconds=0.4, rate=16000):
    time = np.arange(round(seconds * rate)) / rate
    return 0.3 * np.sin(2 * np.pi * hertz * time * (1 + time / 4))


def write_clips(folder, names=None):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / name for name in names or [f"clip{index}.wav" for index in range(len(TEXTS))]]
    for index, path in enumerate(paths):
        soundfile.write(path, tone(300 + 200 * index, 0.4 + 0.1 * index), 16000)
    return paths


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def official_folder_with_tokenizer(folder, offset=0):
    """Its graph has the official signature. A token is the loudest mel bin of every fourth frame, plus the frames."""
    shutil.copytree(GOLDEN / "model", folder)
    constants = {"zero": [0], "four": [4], "time_axis": [1], "offset": [offset]}
    nodes = [
        helper.make_node("ArgMax", ["feats"], ["loudest"], axis=1, keepdims=0),
        helper.make_node("Cast", ["feats_length"], ["frames"], to=TensorProto.INT64),
        helper.make_node("Slice", ["loudest", "zero", "frames", "time_axis", "four"], ["strided"]),
        helper.make_node("Add", ["strided", "frames"], ["shifted"]),
        helper.make_node("Add", ["shifted", "offset"], ["indices"]),
    ]
    inputs = [
        helper.make_tensor_value_info("feats", TensorProto.FLOAT, [1, 128, "frames"]),
        helper.make_tensor_value_info("feats_length", TensorProto.INT32, [1]),
    ]
    outputs = [helper.make_tensor_value_info("indices", TensorProto.INT64, [1, "tokens"])]
    initializers = [numpy_helper.from_array(np.array(value), name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "stand_in", inputs, outputs, initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "speech_tokenizer_v2.onnx")
    return folder
