"""Reads L-CNN's and LineNet's `wireframe.yaml` as options."""

import logging
from collections.abc import Iterator
from pathlib import Path

import yaml

from trainyard.errors import UserError

logger = logging.getLogger(__name__)
Entry = tuple[yaml.Node, yaml.Node]
_SECTIONS = ("io", "model", "optim")
_SAME_NAME = (
    "n_stc_posl", "n_stc_negl", "n_dyn_junc", "n_dyn_posl", "n_dyn_negl", "n_dyn_othr", "n_pts0", "n_pts1", "dim_loi",
    "dim_fc", "use_cood", "use_slop", "n_out_line", "eval_junc_thres",
)  # fmt: skip
_TERMS = {name: name for name in ("jmap", "lmap", "joff", "lpos", "lneg")}
_TERMS |= {"junc_map": "jmap", "line_map": "lmap", "junc_offset": "joff"}
_OPTIONS = {
    "io.logdir": "output_dir",
    "io.datadir": "train_data",
    "io.resume_from": "resume_from_checkpoint",
    "io.num_workers": "dataloader_num_workers",
    "io.validation_interval": "eval_steps",
    "model.batch_size": "global_batch_size",
    "model.batch_size_eval": "per_device_eval_batch_size",
    **{f"model.{name}": name for name in _SAME_NAME},
    **{f"model.loss_weight.{name}": f"{term}_weight" for name, term in _TERMS.items()},
    "optim.name": "optim",
    "optim.lr": "learning_rate",
    "optim.amsgrad": "amsgrad",
    "optim.weight_decay": "weight_decay",
    "optim.max_epoch": "num_train_epochs",
    "optim.lr_decay_epoch": "lr_decay_epochs",
}
_UNUSED = {
    "io.tensorboard_port", "model.image.mean", "model.image.stddev", "model.head_size", "model.backbone", "model.depth",
    "model.num_stacks", "model.num_blocks", "model.n_out_junc", "model.use_conv",
}  # fmt: skip


def translate_wireframe_config(entries: list[Entry], path: Path) -> list[Entry]:
    """Entries that are not in one of its three sections stay as they are."""
    sections = [
        entry
        for entry in entries
        if str(entry[0].value).lower() in _SECTIONS and isinstance(entry[1], yaml.MappingNode)
    ]
    options, leaves = [entry for entry in entries if entry not in sections], dict(_leaves(sections, ""))
    for name, (key, node) in leaves.items():
        place = f"{path}:{key.start_mark.line + 1}"
        if name == "model.use_conv" and str(node.value).lower() not in ("0", "false"):
            raise UserError(f"{place}: use_conv: only the fully connected verifier exists here")
        if name in _UNUSED:
            continue
        if name not in _OPTIONS:
            raise UserError(f"{place}: {name} is not a key of wireframe.yaml")
        if name == "optim.name":
            node = _text(str(node.value).lower(), key)
        elif name == "io.validation_interval":  # in images
            batch = str(leaves["model.batch_size"][1].value) if "model.batch_size" in leaves else "6"
            if str(node.value).isdecimal() and batch.isdecimal() and int(batch):
                node = _text(str(-(-int(node.value) // int(batch))), key)
        elif name == "optim.lr_decay_epoch":
            options.append((_text("lr_scheduler_type", key), _text("step", key)))
        options.append((_text(_OPTIONS[name], key), node))
    if unused := [name for name in leaves if name in _UNUSED]:
        logger.warning(
            "%s: these have no effect here, where --backbone chooses the network: %s", path, ", ".join(unused)
        )
    return options


def _leaves(entries: list[Entry], prefix: str) -> Iterator[tuple[str, Entry]]:
    for key, node in entries:
        name = prefix + str(key.value).lower()
        if isinstance(node, yaml.MappingNode) and name.count(".") < 2:
            yield from _leaves(node.value, f"{name}.")
        else:
            yield name, (key, node)


def _text(value: str, at: yaml.Node) -> yaml.Node:
    return yaml.ScalarNode("tag:yaml.org,2002:str", value, at.start_mark)
