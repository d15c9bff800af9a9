"""What the tests of DeepSpeed's files share."""

import json

import numpy as np
import torch

from tests import toy_script
from training.launch import startup
from training.options import TrainingOptions


def resolve(tmp_path, content, *arguments):
    (tmp_path / "ds.json").write_text(json.dumps(content))
    return startup.resolve_options(TrainingOptions, ["--deepspeed", str(tmp_path / "ds.json"), *arguments], "", "")


def exported_loss(folder, precision):
    """The toy's evaluation loss, from `final/` alone."""
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    model = toy_script.Toy().eval()
    model.load_state_dict(folder.weights)
    rows = toy_script.make_split(7, 100).rows
    batch = toy_script.collate(rows, [np.random.default_rng(0)] * len(rows))
    with torch.no_grad():
        batch = toy_script.add_targets(model, batch)
        with torch.autocast("cpu", dtype, enabled=precision != "fp32"):
            return toy_script.compute_loss(model, batch)["value_loss"].item() / len(batch["points"])
