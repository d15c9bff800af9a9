"""The other trainers' keys whose meaning takes more than a new name. A rule raises `UserError` with its reason."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llm_training.other_trainers.dataset_info import DatasetInfo
from llm_training.other_trainers.entries import Layer, Value, as_items, is_off, is_true
from llm_training.other_trainers.keys import LLAMA_FACTORY, SWIFT
from trainyard.errors import UserError

_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_SCRIPT_OF_STAGE = {
    **dict.fromkeys(("pt", "sft"), "train_llm"),
    **dict.fromkeys(("dpo", "kto", "rm", "orpo", "simpo", "cpo"), "train_preference"),
    "grpo": "train_grpo",
    "ppo": "train_ppo",
}
_SELF_COGNITION = "swift/self-cognition"


@dataclass
class Context:
    dialect: str
    script: str
    given: Layer
    """All keys, under their own names."""
    layer: Layer = field(default_factory=dict)
    """The file, or the flags, that the key in hand comes from."""

    def __post_init__(self) -> None:
        folder = Path(str(self.given.get("dataset_dir") or "data")).expanduser()
        self.datasets = DatasetInfo(folder, self.given.get("stage") == "pt")

    @property
    def is_record_of_a_run(self) -> bool:
        """ms-swift's `args.json` holds every option, also those that nobody chose."""
        return "model_meta" in self.layer or "swift_version" in self.layer


Rule = Callable[[Value, Context], Layer | str]
"""Gives our options, or says why the key is passed over."""


def _stage(value: Value, context: Context) -> Layer:
    script = _SCRIPT_OF_STAGE.get(str(value))
    if script != context.script:
        raise UserError(f"run this with {script}.py" if script else f"it is none of {', '.join(_SCRIPT_OF_STAGE)}")
    if script == "train_llm":
        return {"stage": value}
    is_left_to_the_loss = value == "dpo" and context.given.get("pref_loss") in ("orpo", "simpo")
    return {"method": value} if script == "train_preference" and not is_left_to_the_loss else {}


def _pref_loss(value: Value, _: Context) -> Layer:
    return {"method": value} if value in ("orpo", "simpo") else {"loss_type": value}


def _data(option: str) -> Rule:
    def rule(value: Value, context: Context) -> Layer:
        if context.dialect == LLAMA_FACTORY:
            return {option: [context.datasets.source_of(name) for name in as_items(value)]}
        names = value if isinstance(value, list) else [str(value)]
        layer: Layer = {option: [name for name in names if not name.startswith(_SELF_COGNITION)] or None}
        for name in names:
            if name.startswith(f"{_SELF_COGNITION}#"):
                layer["self_cognition_rows"] = name.partition("#")[2]
        return layer

    return rule


def _identity(option: str) -> Rule:
    def rule(value: Value, context: Context) -> Layer | str:
        if context.dialect == SWIFT and _SELF_COGNITION not in str(context.given.get("dataset")):
            return f"ms-swift uses it only with the data set {_SELF_COGNITION}"
        return {option: value}

    return rule


def _val_size(value: Value, _: Context) -> Layer:
    if not re.fullmatch(r"0*\.?0*|0*\.\d+|\d(\.\d*)?e-\d+", str(value)):
        raise UserError("only a share can be held out, such as 0.05")
    return {"eval_ratio": value}


def _names(option: str) -> Rule:
    return lambda value, _: {option: ["all-linear" if name == "all" else name for name in as_items(value)]}


def _switch(**options: Value) -> Rule:
    return lambda value, _: dict(options) if is_true(value) else {}


def _adapter(value: Value, context: Context) -> Layer:
    if len(as_items(value)) > 1 or is_true(context.given.get("create_new_adapter")):
        raise UserError("one adapter can be trained further. Merge the others first, with export_model.py")
    if not as_items(value):
        raise UserError("it names no adapter")
    return {"model": as_items(value)[0]}


def _torch_dtype(value: Value, context: Context) -> Layer:
    precision = _PRECISIONS.get(str(value).removeprefix("torch."))
    is_decided = is_true(context.given.get("bf16")) or is_true(context.given.get("fp16"))
    return {"precision": precision} if precision and not is_decided else {}


def _strategy(option: str) -> Rule:
    def rule(value: Value, _: Context) -> Layer | str:
        if value == "epoch":
            return f"epochs are not counted for this. Set --{option}"
        return {option: "0"} if is_off(value) else {}

    return rule


def _steps(option: str, strategy: str) -> Rule:
    def rule(value: Value, context: Context) -> Layer:
        if context.given.get(strategy) == "no":
            return {}
        if re.fullmatch(r"0\.0*[1-9]\d*", str(value)):
            raise UserError("give a number of steps, not a share")
        return {option: value}

    return rule


def _warmup_steps(value: Value, _: Context) -> Layer:
    """For transformers, a value below 1 is a share, and any steps win over a ratio."""
    if is_off(value):
        return {}
    return {"warmup_ratio": value} if str(value).startswith("0.") else {"warmup_steps": value}


def _warmup_ratio(value: Value, context: Context) -> Layer:
    return {"warmup_ratio": value} if is_off(context.given.get("warmup_steps")) else {}


def _optim(value: Value, _: Context) -> Layer:
    names = {"adamw_bnb_8bit": "adamw_8bit", "paged_adamw_8bit": "adamw_8bit", "paged_adamw_32bit": "adamw"}
    return {"optim": names.get(str(value), value)}


def _deepspeed(value: Value, _: Context) -> Layer:
    """`args.json` holds the whole JSON, and LLaMA-Factory's examples name a file in its own checkout."""
    if isinstance(value, dict):
        zero = _section(value, "zero_optimization", "stage: 3")
        offloads = _section(zero, "offload_optimizer", "device: cpu").get("device", "none") != "none"
        return {"deepspeed": f"zero{zero.get('stage', 0)}{'_offload' if offloads else ''}"}
    stock = re.search(r"ds_z(\d)(_offload)?_config\.json$", str(value))
    if stock and not Path(str(value)).is_file():
        return {"deepspeed": f"zero{stock[1]}{stock[2] or ''}"}
    return {"deepspeed": value}


def _section(config: dict[str, Any], key: str, example: str) -> dict[str, Any]:
    section = config.get(key) or {}
    if not isinstance(section, dict):
        raise UserError(f"its {key} must be a mapping, such as {{{example}}}")
    return section


def _template(value: Value, context: Context) -> Layer | str:
    if context.given.get("stage") == "pt" or context.given.get("use_chat_template") == "false":
        return "plain text gets no template"
    return {"template": "plain" if value == "default" else value}


def _attention(value: Value, context: Context) -> Layer | str:
    if context.dialect == SWIFT:
        return "rows run packed, in torch's own flash kernel"
    return {"attn_impl": value}


def _rope_scaling(value: Value, _: Context) -> Layer:
    if value == "dynamic":
        raise UserError("a row's result would depend on the longest row of its batch. Use yarn or linear")
    return {"rope_scaling": value}


def _pissa(value: Value, context: Context) -> Layer:
    iterations = context.given.get("pissa_iter", "16")
    return {"init_weights": "pissa" if iterations == "-1" else f"pissa_niter_{iterations}"} if is_true(value) else {}


def _unless_recorded(option: str, reason: str) -> Rule:
    return lambda value, context: reason if context.is_record_of_a_run else {option: value}


def _only_if_on(option: str) -> Rule:
    return lambda value, _: {} if is_off(value) else {option: value}


def _read_elsewhere(_value: Value, _context: Context) -> Layer:
    return {}


RULES: dict[str, Rule] = {
    "stage": _stage,
    "rlhf_type": _stage,
    "use_chat_template": lambda value, _: {"stage": "pt"} if is_off(value) else {},
    "pref_loss": _pref_loss,
    "dataset": _data("train_data"),
    "eval_dataset": _data("eval_data"),
    "val_dataset": _data("eval_data"),
    "columns": lambda value, _: {"columns": json.dumps(value) if isinstance(value, dict) else value},
    "val_size": _val_size,
    "model_name": _identity("model_name"),
    "model_author": _identity("model_author"),
    "template": _template,
    "mask_history": _switch(loss_scale="last_round"),
    "train_on_prompt": _switch(loss_scale="all"),
    "lora_target": _names("target_modules"),
    "lora_target_modules": _names("target_modules"),
    "additional_target": _names("modules_to_save"),
    "galore_target": lambda value, _: {} if value == "all" else {"galore_target_modules": as_items(value)},
    "adapter_name_or_path": _adapter,
    "adapters": _adapter,
    "pissa_init": _pissa,
    "bf16": _switch(precision="bf16"),
    "fp16": _switch(precision="fp16"),
    "torch_dtype": _torch_dtype,
    "disable_gradient_checkpointing": _switch(gradient_checkpointing="false"),
    "attn_impl": _attention,
    "rope_scaling": _rope_scaling,
    "optim": _optim,
    "deepspeed": _deepspeed,
    "max_steps": lambda value, _: {} if value == "-1" else {"max_steps": value},
    "warmup_steps": _warmup_steps,
    "warmup_ratio": _warmup_ratio,
    "eval_strategy": _strategy("eval_steps"),
    "evaluation_strategy": _strategy("eval_steps"),
    "save_strategy": _strategy("save_steps"),
    "eval_steps": _steps("eval_steps", "eval_strategy"),
    "save_steps": _steps("save_steps", "save_strategy"),
    "logging_steps": _steps("logging_steps", "logging_strategy"),
    "report_to": lambda value, _: {"report_to": "tensorboard" if value == "all" else value},
    "output_dir": _unless_recorded("output_dir", "that folder holds ms-swift's own run"),
    "torch_compile": _unless_recorded("torch_compile", "a run that is long enough compiles by itself"),
    "neftune_noise_alpha": _only_if_on("neftune_noise_alpha"),
    **dict.fromkeys(("dataset_dir", "pissa_iter", "create_new_adapter"), _read_elsewhere),
}
OPTION_OF_RULE = {"dataset": "train_data", "eval_dataset": "eval_data", "val_dataset": "eval_data"}
"""If this option is given too, the key is not even looked up."""
