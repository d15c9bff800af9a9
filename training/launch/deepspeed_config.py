"""Reconciles a DeepSpeed JSON with the options, and derives the copy that the engine gets."""

import copy
import difflib
import json
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from training.launch import deepspeed_keys as keys
from training.launch.deepspeed_file import read_deepspeed_file
from training.launch.deepspeed_keys import ZERO
from training.options import TrainingOptions
from trainyard.errors import UserError
from trainyard.shipped import find_file, shipped_names

Setting = tuple[str, str, Any]  # a JSON key, the option that it decides, and that option's value

_BATCH_OPTIONS = ("global_batch_size", "global_batch_tokens", "per_device_train_batch_size")
_OFFLOADS = {"offload_optimizer": 1, "offload_param": 3}  # with the lowest stage that has it
_SCHEDULERS = {  # DeepSpeed's class: our schedule, and its parameters beside the warm-up's length and type
    "WarmupLR": ("constant", ("warmup_min_lr", "warmup_max_lr")),
    "WarmupDecayLR": ("linear", ("warmup_min_lr", "warmup_max_lr", "total_num_steps")),
    "WarmupCosineLR": ("cosine", ("warmup_min_ratio", "cos_min_ratio", "total_num_steps")),
}
_EVERY_SCHEDULER_TAKES = ("warmup_num_steps", "warmup_type", "last_batch_iteration")
_DISPLACED = {"warmup_steps": "warmup_ratio", "max_steps": "num_train_epochs"}  # the first would void the second
_DTYPE_NAMES = ("fp32", "bf16", "fp16")
_REDUCE_BUCKET_SIZE = 50_000_000  # DeepSpeed's own default would take 2 GB of each GPU in fp32


@dataclass
class DeepSpeedConfig:
    source: str
    content: dict[str, Any]  # without the entries that were "auto"

    @property
    def stage(self) -> int:
        return int(self.get(f"{ZERO}.stage") or 0)

    def get(self, dotted_key: str) -> Any:
        value: Any = self.content
        for key in dotted_key.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def adopt_into(self, given: Mapping[str, Any], world_size: int) -> dict[str, Any]:
        """The user's options together with those that the JSON sets."""
        merged = dict(given)
        origins = {name: f"--{name} {value}" for name, value in given.items()}

        def adopt(key: str, name: str, value: Any) -> None:
            theirs = merged.get(name, value)
            if name in ("optim", "lr_scheduler_type"):  # Hugging Face's names add to ours, as in adamw_torch
                theirs = theirs.partition("_")[0]
            if theirs != value:
                raise self._conflict(key, origins[name])
            if name not in given and _DISPLACED.get(name) in given:
                raise self._conflict(key, origins[_DISPLACED[name]])
            merged[name] = value
            origins.setdefault(name, self._describe(key))

        for setting in self._settings():
            adopt(*setting)
        if self.get("scheduler.params"):
            for setting in self._schedule_settings(merged.get("learning_rate")):
                adopt(*setting)
        precision = merged.get("precision")
        if precision and self.get(f"{precision}.enabled") is False:
            raise self._conflict(f"{precision}.enabled", origins["precision"])
        if "report_to" not in merged and self._trackers():
            merged["report_to"] = list(dict.fromkeys(["tensorboard", *self._trackers()]))
        _settle_batch(merged, origins, world_size)
        return merged

    def default_schedule(self) -> dict[str, Any]:
        """The options for a scheduler that leaves all values on "auto". A schedule that the user chooses wins."""
        if not self.get("scheduler") or self.get("scheduler.params"):
            return {}
        return {name: value for _, name, value in self._schedule_settings(learning_rate=None)}

    def for_engine(self, options: TrainingOptions, on_gpu: bool) -> dict[str, Any]:
        config: dict[str, Any] = {ZERO: {"reduce_bucket_size": _REDUCE_BUCKET_SIZE}}
        for key, value in self._entries():
            if key in keys.PASSED_ON:
                *sections, name = key.split(".")
                target = config
                for section in sections:
                    target = target.setdefault(section, {})
                target[name] = copy.deepcopy(value)

        # Stage 0 cannot keep fp32 gradients beside 16-bit weights, so there the core casts, scales and clips.
        sharded = self.stage > 0
        config.update(
            train_micro_batch_size_per_gpu=1,  # real sizes vary freely
            gradient_accumulation_steps=1,  # the core drives the boundary
            gradient_clipping=options.max_grad_norm if sharded else 0.0,
            communication_data_type=self._reduction_dtype(options),
            zero_force_ds_cpu_optimizer=False,
        )
        for precision in ("bf16", "fp16"):
            config.setdefault(precision, {})["enabled"] = sharded and options.precision == precision
        if sharded and options.precision != "fp32":
            config["data_types"] = {"grad_accum_dtype": "fp32"}
        for offload, lowest_stage in _OFFLOADS.items():
            if self.stage < lowest_stage or not self._offloads(offload):
                config[ZERO].pop(offload, None)
            elif not on_gpu:
                config[ZERO][offload]["pin_memory"] = False
        return config

    def tracker_variables(self) -> dict[str, str]:
        """The environment variables that stand for the settings of the enabled monitors."""
        variables = {}
        for key, variable in keys.MONITOR_VARIABLES.items():
            section = key.partition(".")[0]
            if self.get(f"{section}.enabled") and self.get(key) is not None:
                variables[variable] = str(self.get(key))
        return variables

    def notes(self, options: TrainingOptions) -> list[str]:
        """A sentence for each setting of the file that this run does not follow."""
        reasons = {}
        for key, value in self._entries():
            if key in keys.OVERRIDDEN and value != keys.OVERRIDDEN[key][0]:
                reasons[key] = keys.OVERRIDDEN[key][1]
        for offload, lowest_stage in _OFFLOADS.items():
            if self._offloads(offload) and self.stage < lowest_stage:
                reasons[f"{ZERO}.{offload}"] = f"ZeRO-{self.stage} does not have it"
        if self.get("communication_data_type") not in (None, self._reduction_dtype(options)):
            reasons["communication_data_type"] = f"it is not the run's precision, {options.precision}"
        if self.get("optimizer.params.lr") not in (None, options.learning_rate):
            reasons["optimizer.params.lr"] = "the scheduler's warmup_max_lr wins, as in DeepSpeed"
        if any(getattr(options, name) != value for name, value in self.default_schedule().items()):
            reasons["scheduler"] = (
                f"the run's own schedule wins ({options.lr_scheduler_type}, after a {options.warmup_type} warm-up)"
            )
        for section, tracker in keys.MONITORS.items():
            if self.get(f"{section}.enabled") and tracker not in options.report_to:
                reasons[section] = "--report_to leaves it out"
        return [f'{self.source}: "{key}" is not applied: {reason}' for key, reason in reasons.items()]

    def check_supported(self) -> None:
        if self.get("scheduler"):
            self._check_scheduler()
        for key, value in self._entries():
            if key not in keys.KNOWN:
                raise self._unknown(key)
            if key in keys.ONLY_VALUE and value != keys.ONLY_VALUE[key][0]:
                raise UserError(f"{self._describe(key)} cannot be honoured: {keys.ONLY_VALUE[key][1]}")
        stage = self.get(f"{ZERO}.stage")
        if isinstance(stage, bool) or stage not in (None, 0, 1, 2, 3):
            raise UserError(f"{self._describe(f'{ZERO}.stage')} is not 0, 1, 2 or 3")
        for offload in _OFFLOADS:
            self._check_choice(f"{ZERO}.{offload}.device", ("cpu", "none"))
        self._check_choice("communication_data_type", _DTYPE_NAMES)
        for section in ("bf16", "fp16", *keys.MONITORS):
            self._check_switch(f"{section}.enabled")
        for name in ("amsgrad", "adam_w_mode"):
            self._check_switch(f"optimizer.params.{name}")
        if self.get("optimizer") and str(self.get("optimizer.type")).lower() not in ("adam", "adamw"):
            raise UserError(f"{self._describe('optimizer.type')} cannot be honoured: --optim is adamw or adam")

    def _check_scheduler(self) -> None:
        kind = self.get("scheduler.type")
        if str(kind) not in _SCHEDULERS:
            raise UserError(
                f"{self._describe('scheduler.type')} cannot be honoured: use one of {', '.join(_SCHEDULERS)}, or "
                "remove the scheduler and use --lr_scheduler_type"
            )
        self._check_choice("scheduler.params.warmup_type", ("linear", "log"))
        _, own_parameters = _SCHEDULERS[kind]
        for key, _ in self._entries("scheduler"):
            name = key.rpartition(".")[2]
            if name not in ("type", *own_parameters, *_EVERY_SCHEDULER_TAKES):
                raise UserError(f"{self._describe(key)} is not a parameter of {kind}")

    def _check_choice(self, key: str, choices: tuple[str, ...]) -> None:
        if self.get(key) not in (None, *choices):
            raise UserError(f"{self._describe(key)} cannot be honoured: use {' or '.join(map(json.dumps, choices))}")

    def _check_switch(self, key: str) -> None:
        if not isinstance(self.get(key), bool | None):
            raise UserError(f'{self._describe(key)} must be true, false or "auto"')

    def _entries(self, section: str = "") -> Iterator[tuple[str, Any]]:
        """Each dotted key with its value, but for nulls and for sections that are switched off."""
        content = self.get(section) if section else self.content
        for name, value in content.items():
            key = f"{section}.{name}" if section else name
            if "." in name:
                raise UserError(f'{self.source}: "{name}" has a dot. Put each level into an object of its own')
            switched_off = isinstance(value, dict) and value.get("enabled") is False and not section
            if value is None or switched_off:
                continue
            if not keys.is_section(key):
                yield key, value
            elif isinstance(value, dict):
                yield from self._entries(key)
            else:
                raise UserError(f'{self.source}: "{key}" must be an object')

    def _offloads(self, offload: str) -> bool:
        return self.get(f"{ZERO}.{offload}.device") == "cpu"

    def _trackers(self) -> list[str]:
        return [tracker for section, tracker in keys.MONITORS.items() if self.get(f"{section}.enabled")]

    def _reduction_dtype(self, options: TrainingOptions) -> str:
        """Sums in 16 bits lose more with every rank, so they are used only where the file asks for them."""
        asked = self.get("communication_data_type")
        return asked if asked and asked == options.precision else "fp32"

    def _settings(self) -> Iterator[Setting]:
        """The options that the JSON decides, but for the shape of the schedule."""
        for key, (name, kind) in keys.NUMBERS.items():
            if key == "optimizer.params.lr" and self.get("scheduler.params.warmup_max_lr") is not None:
                continue
            if self.get(key) is not None:
                yield key, name, self._number(key, self.get(key), kind)
        betas = self.get("optimizer.params.betas")
        if betas is not None:
            if not isinstance(betas, list) or len(betas) != 2:
                raise UserError(f"{self._describe('optimizer.params.betas')} must be two numbers")
            for name, beta in zip(("adam_beta1", "adam_beta2"), betas, strict=True):
                yield "optimizer.params.betas", name, self._number("optimizer.params.betas", beta, float)
        if self.get("optimizer.params.amsgrad") is not None:
            yield "optimizer.params.amsgrad", "amsgrad", self.get("optimizer.params.amsgrad")
        if self.get("optimizer.type"):
            # DeepSpeed's "Adam" decouples the decay unless told not to.
            is_adam = self.get("optimizer.type").lower() == "adam"
            coupled = is_adam and self.get("optimizer.params.adam_w_mode") is False
            yield "optimizer.type", "optim", "adam" if coupled else "adamw"
        for precision in ("bf16", "fp16"):
            if self.get(f"{precision}.enabled"):
                yield f"{precision}.enabled", "precision", precision
        if self.get("bf16.enabled") is False and self.get("fp16.enabled") is False:
            yield "bf16.enabled", "precision", "fp32"

    def _schedule_settings(self, learning_rate: float | None) -> Iterator[Setting]:
        """The shape of the schedule. Where the JSON is silent, DeepSpeed's defaults hold."""
        kind = self.get("scheduler.type")
        yield "scheduler.type", "lr_scheduler_type", _SCHEDULERS[kind][0]
        yield "scheduler", "warmup_type", self.get("scheduler.params.warmup_type") or "log"
        if kind == "WarmupCosineLR":
            start = self._scheduler_number("warmup_min_ratio", default=0.0)
            end = self._scheduler_number("cos_min_ratio", default=1e-4)
        else:
            start = self._lowest_rate_as_share(learning_rate)
            end = start if kind == "WarmupDecayLR" else 0.0
        yield "scheduler", "warmup_min_ratio", start
        yield "scheduler", "min_lr_ratio", end

    def _lowest_rate_as_share(self, learning_rate: float | None) -> float:
        lowest_rate = self._scheduler_number("warmup_min_lr", default=0.0)
        if lowest_rate == 0:
            return 0.0
        if learning_rate is None or lowest_rate > learning_rate:
            raise UserError(
                f"{self._describe('scheduler.params.warmup_min_lr')} needs a warmup_max_lr or a --learning_rate "
                "that is at least as high"
            )
        return lowest_rate / learning_rate

    def _scheduler_number(self, name: str, default: float) -> float:
        key = f"scheduler.params.{name}"
        return default if self.get(key) is None else self._number(key, self.get(key), float)

    def _number(self, key: str, value: Any, kind: Any) -> Any:
        is_number = type(value) in (int, float) and 0 <= value <= sys.float_info.max
        if not is_number or kind(value) != value:
            wanted = "a whole number" if kind is int else "a number"
            raise UserError(f'{self._describe(key)} must be {wanted}, not below 0, or "auto"')
        if kind is int and value < 1 and key != "scheduler.params.warmup_num_steps":
            raise UserError(f"{self._describe(key)} must be at least 1")
        return kind(value)

    def _describe(self, key: str) -> str:
        return f'"{key}": {json.dumps(self.get(key))} in {self.source}'

    def _conflict(self, key: str, other: str) -> UserError:
        return UserError(f'{self._describe(key)} contradicts {other}. Set it to "auto", or make them agree')

    def _unknown(self, key: str) -> UserError:
        section, _, name = key.rpartition(".")
        neighbours = [known.rpartition(".")[2] for known in keys.KNOWN if known.rpartition(".")[0] == section]
        close = difflib.get_close_matches(name, neighbours, n=1, cutoff=0.8)
        advice = f'Did you mean "{close[0]}"?' if close else "Remove it"
        return UserError(f'{self.source}: "{key}" is not a setting that Trainyard can honour. {advice}')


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
        if launcher_stage is not None and isinstance(config.content.get(ZERO, {}), dict):
            config.content.setdefault("zero_optimization", {}).setdefault("stage", int(launcher_stage))
            config.check_supported()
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
    return DeepSpeedConfig(str(path), read_deepspeed_file(path))


def _from_launcher_variables() -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": int(os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2"))}
    for offload in ("offload_optimizer", "offload_param"):
        device = os.environ.get(f"ACCELERATE_DEEPSPEED_{offload.upper()}_DEVICE", "none")
        if device != "none":
            zero[offload] = {"device": device}
    content: dict[str, Any] = {"zero_optimization": zero}
    for key in ("gradient_accumulation_steps", "gradient_clipping"):
        value = os.environ.get(f"ACCELERATE_{key.upper()}", "auto")
        if value not in ("auto", "none"):
            content[key] = float(value)
    return content
