"""Reconciles a DeepSpeed JSON with the options, and derives the copy that the engine gets."""

import copy
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from training.options import TrainingOptions
from trainyard.errors import UserError
from trainyard.shipped import find_file, shipped_names
from trainyard.text_files import read_text

_NUMBERS = {  # JSON key: the option that it sets, and its type
    "gradient_accumulation_steps": ("gradient_accumulation_steps", int),
    "train_batch_size": ("global_batch_size", int),
    "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", int),
    "gradient_clipping": ("max_grad_norm", float),
    "optimizer.params.lr": ("learning_rate", float),
    "optimizer.params.eps": ("adam_epsilon", float),
    "optimizer.params.weight_decay": ("weight_decay", float),
}
_BATCH_OPTIONS = ("global_batch_size", "global_batch_tokens", "per_device_train_batch_size")
_OPTIMIZER_PARAMS = {"lr", "eps", "weight_decay", "betas", "amsgrad", "adam_w_mode", "torch_adam"}
_PASSED_ON = {
    "zero_optimization", "bf16", "fp16", "data_types", "communication_data_type", "steps_per_print",
    "wall_clock_breakdown", "memory_breakdown", "dump_state", "flops_profiler", "comms_logger",
    "zero_allow_untested_optimizer",
}  # fmt: skip
_TAKEN_OVER = {"optimizer", "scheduler", *_NUMBERS}
_ONLY_VALUE: dict[str, tuple[Any, str]] = {  # JSON key: the one value that can be honoured, and why
    "zero_force_ds_cpu_optimizer": (False, "torch's fused Adam runs the offloaded step"),
    "prescale_gradients": (False, "the loss is already divided by its global count"),
    "data_types.grad_accum_dtype": ("fp32", "gradients accumulate in fp32"),
    "bf16.check_grad_overflow": (True, "non-finite steps must be noticed"),
    "zero_optimization.compute_grad_norm": (True, "non-finite steps must be noticed"),
    "zero_optimization.offload_optimizer.ratio": (1, "checkpoints need the whole optimizer in one place"),
    "zero_optimization.zero_quantized_weights": (False, "it would change the result"),
    "zero_optimization.zero_quantized_gradients": (False, "it would change the result"),
    "zero_optimization.zenflow": (None, "it would change the result"),
}


@dataclass
class DeepSpeedConfig:
    source: str
    content: dict[str, Any]  # without the entries that were "auto"

    @property
    def stage(self) -> int:
        return self.get("zero_optimization.stage") or 0

    def get(self, dotted_key: str) -> Any:
        value: Any = self.content
        for key in dotted_key.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def adopt_into(self, given: Mapping[str, Any], world_size: int) -> dict[str, Any]:
        """The user's options together with those that the JSON sets."""
        merged = dict(given)
        origins = {name: f"--{name} {value}" for name, value in given.items()}
        for key, name, value in self._settings():
            theirs = merged.get(name, value)
            if (theirs.partition("_")[0] if name == "optim" else theirs) != value:
                raise self._conflict(key, origins[name])
            merged[name] = value
            origins.setdefault(name, self._describe(key))
        precision = merged.get("precision")
        if precision and self.get(f"{precision}.enabled") is False:
            raise self._conflict(f"{precision}.enabled", origins["precision"])
        _settle_batch(merged, origins, world_size)
        return merged

    def for_engine(self, options: TrainingOptions, on_gpu: bool) -> dict[str, Any]:
        config = {key: copy.deepcopy(value) for key, value in self.content.items() if key in _PASSED_ON}
        # Stage 0 cannot keep fp32 gradients beside 16-bit weights, so there the core casts, scales and clips.
        sharded = self.stage > 0
        config.update(
            train_micro_batch_size_per_gpu=1,  # real sizes vary freely
            gradient_accumulation_steps=1,  # the core drives the boundary
            gradient_clipping=options.max_grad_norm if sharded else 0.0,
            zero_force_ds_cpu_optimizer=False,
        )
        for precision in ("bf16", "fp16"):
            config.setdefault(precision, {})["enabled"] = sharded and options.precision == precision
        if config["bf16"]["enabled"]:
            config.setdefault("data_types", {})["grad_accum_dtype"] = "fp32"
        if not on_gpu:
            for offload in ("offload_optimizer", "offload_param"):
                if self.get(f"zero_optimization.{offload}"):
                    config["zero_optimization"][offload]["pin_memory"] = False
        return config

    def check_supported(self) -> None:
        for key, value in self.content.items():
            switched_off = isinstance(value, dict) and value.get("enabled") is False
            if key not in {*_PASSED_ON, *_TAKEN_OVER, *_ONLY_VALUE} and not switched_off:
                raise UserError(f'{self.source}: "{key}" is not a setting that Trainyard can honour; remove it')
        for key in ("zero_optimization", "bf16", "fp16", "data_types", "optimizer", "optimizer.params", "scheduler"):
            if not isinstance(self.get(key), dict | None):
                raise UserError(f'{self.source}: "{key}" must be an object')
        for key, (allowed, reason) in _ONLY_VALUE.items():
            if self.get(key) not in (None, allowed):
                raise UserError(f"{self._describe(key)} cannot be honoured: {reason}")
        if self.stage not in (0, 1, 2, 3):
            raise UserError(f"{self._describe('zero_optimization.stage')} is not 0, 1, 2 or 3")
        for key in ("zero_optimization.offload_optimizer.device", "zero_optimization.offload_param.device"):
            if self.get(key) == "nvme":
                raise UserError(f'{self._describe(key)} cannot be honoured: use "cpu"')
        if self.get("scheduler.params"):
            raise UserError(
                f'{self._describe("scheduler.params")} cannot be honoured: leave them on "auto" or remove the '
                "scheduler, and use --lr_scheduler_type and --warmup_steps"
            )
        if self.get("optimizer") and str(self.get("optimizer.type")).lower() not in ("adam", "adamw"):
            raise UserError(f"{self._describe('optimizer.type')} cannot be honoured: --optim is adamw or adam")
        for name in set(self.get("optimizer.params") or ()) - _OPTIMIZER_PARAMS:
            raise UserError(f"{self._describe(f'optimizer.params.{name}')} cannot be honoured by --optim")

    def _settings(self) -> Iterator[tuple[str, str, Any]]:
        """(JSON key, option, value) for each option that the JSON decides."""
        for key, (name, kind) in _NUMBERS.items():
            if (value := self.get(key)) is not None:
                yield key, name, self._number(key, value, kind)
        if (betas := self.get("optimizer.params.betas")) is not None:
            if not isinstance(betas, list) or len(betas) != 2:
                raise UserError(f"{self._describe('optimizer.params.betas')} must be two numbers")
            for name, beta in zip(("adam_beta1", "adam_beta2"), betas, strict=True):
                yield "optimizer.params.betas", name, self._number("optimizer.params.betas", beta, float)
        if (amsgrad := self.get("optimizer.params.amsgrad")) is not None:
            yield "optimizer.params.amsgrad", "amsgrad", bool(amsgrad)
        if kind := self.get("optimizer.type"):
            # DeepSpeed's "Adam" decouples the decay unless told not to.
            coupled = str(kind).lower() == "adam" and self.get("optimizer.params.adam_w_mode") is False
            yield "optimizer.type", "optim", "adam" if coupled else "adamw"
        for precision in ("bf16", "fp16"):
            enabled = self.get(f"{precision}.enabled")
            if not isinstance(enabled, bool | None):
                raise UserError(f'{self._describe(f"{precision}.enabled")} must be true, false or "auto"')
            if enabled:
                yield f"{precision}.enabled", "precision", precision
        if self.get("bf16.enabled") is False and self.get("fp16.enabled") is False:
            yield "bf16.enabled", "precision", "fp32"

    def _number(self, key: str, value: Any, kind: Any) -> Any:
        if isinstance(value, bool) or not isinstance(value, int | float) or kind(value) != value:
            raise UserError(f'{self._describe(key)} must be a {"whole " if kind is int else ""}number or "auto"')
        if kind is int and value < 1:
            raise UserError(f"{self._describe(key)} must be at least 1")
        return kind(value)

    def _describe(self, key: str) -> str:
        return f'"{key}": {json.dumps(self.get(key))} in {self.source}'

    def _conflict(self, key: str, other: str) -> UserError:
        return UserError(f'{self._describe(key)} contradicts {other}. Set it to "auto", or make them agree')


def _settle_batch(merged: dict[str, Any], origins: Mapping[str, str], world_size: int) -> None:
    """Leaves one batch option, where the JSON and the user set several that agree."""
    present = [name for name in _BATCH_OPTIONS if name in merged]
    if len(present) < 2:
        return
    if "global_batch_tokens" not in present:
        accumulation, rest = divmod(merged["global_batch_size"], merged["per_device_train_batch_size"] * world_size)
        if not rest and merged.get("gradient_accumulation_steps", accumulation) == accumulation:
            merged["gradient_accumulation_steps"] = accumulation
            del merged["per_device_train_batch_size"]
            return
    named = [origins[name] for name in (*present, "gradient_accumulation_steps") if name in origins]
    raise UserError(f'{" and ".join(named)} contradict each other on {world_size} process(es). Use "auto" in the JSON')


def load_deepspeed_config(name: str | None) -> DeepSpeedConfig | None:
    """The config that `--deepspeed` names, or that `accelerate launch` passed on, or None."""
    from_launcher = os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
    launcher_file = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none") if from_launcher else "none"
    if name or launcher_file != "none":
        config = _read(name or launcher_file)
        launcher_stage = os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE") if from_launcher else None
        if launcher_file != "none" and _read(launcher_file).content != config.content:
            raise UserError(f"--deepspeed {name} contradicts Accelerate's deepspeed_config_file {launcher_file}")
        if launcher_stage is not None:
            config.content.setdefault("zero_optimization", {}).setdefault("stage", int(launcher_stage))
            if config.stage != int(launcher_stage):
                raise UserError(
                    f"ZeRO stage {config.stage} in {config.source} contradicts --zero_stage {launcher_stage}"
                )
    elif from_launcher:
        config = DeepSpeedConfig("Accelerate's DeepSpeed settings", _from_launcher_variables())
    else:
        return None
    config.check_supported()
    return config


def _read(name: str) -> DeepSpeedConfig:
    path = find_file(name, "ds_configs", ".json")
    if path is None:
        raise UserError(f"--deepspeed: no file {name}. Shipped: {', '.join(shipped_names('ds_configs', '.json'))}")
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: not JSON: {error.msg}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path}:1: expected a JSON object")
    return DeepSpeedConfig(str(path), _without_auto(content))


def _from_launcher_variables() -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": int(os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2"))}
    for offload in ("offload_optimizer", "offload_param"):
        if (device := os.environ.get(f"ACCELERATE_DEEPSPEED_{offload.upper()}_DEVICE", "none")) != "none":
            zero[offload] = {"device": device}
    content: dict[str, Any] = {"zero_optimization": zero}
    for key in ("gradient_accumulation_steps", "gradient_clipping"):
        if (value := os.environ.get(f"ACCELERATE_{key.upper()}", "auto")) not in ("auto", "none"):
            content[key] = float(value)
    return content


def _without_auto(content: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in content.items()
        if value not in ("auto", ["auto", "auto"])
    }
