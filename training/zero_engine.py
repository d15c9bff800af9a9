"""The engines on DeepSpeed. Every call into its private parts is in this file."""

import logging
import math
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from training.engine import WEIGHT, Caller, Engine, Objective, ReplicatedEngine
from training.options import DTYPES, TrainingOptions
from training.task import Batch, Sums, UpdateRule
from training.world import World
from trainyard.errors import UserError

_SCALER_COUNTERS = ("cur_iter", "last_overflow_iter", "cur_hysteresis")


def start_deepspeed(config: dict[str, Any], source: str, world: World) -> None:
    """Joins DeepSpeed to the process group and has it check the config, before any weights load."""
    on_cpu = world.device.type == "cpu"
    import deepspeed  # takes seconds

    deepspeed.utils.logger.setLevel(logging.WARNING)
    if on_cpu:
        # It would probe for its C++ ops for seconds, and then compile one for minutes.
        deepspeed.ops.__compatible_ops__ = {}
    deepspeed.init_distributed("gloo" if on_cpu else "nccl", auto_mpi_discovery=False, verbose=False)
    try:
        deepspeed.DeepSpeedConfig(config)
    except (ValueError, AssertionError, TypeError) as error:
        raise UserError(f"{source}: DeepSpeed rejects it: {error}") from None


def _initialize(caller: Caller, optimizer: torch.optim.Optimizer, config: dict[str, Any]) -> Any:
    import deepspeed

    return deepspeed.initialize(model=caller, optimizer=optimizer, config=config)[0]


def _on_device(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Ready for a broadcast from rank 0."""
    if tensor.is_meta:
        return torch.empty(tensor.shape, dtype=dtype, device=device)
    return tensor.to(device, dtype).contiguous()


class StageZeroEngine(ReplicatedEngine):
    """DeepSpeed averages the gradients. It would not skip a NaN step, so the update stays ours."""

    def __init__(
        self, model: nn.Module, options: TrainingOptions, world: World, rule: UpdateRule, config: dict[str, Any]
    ) -> None:
        self._config = config
        super().__init__(model, options, world, rule)
        self.zero_stage = self.wrapped.zero_optimization_stage()

    def _wrap(self, caller: Caller) -> Any:
        return _initialize(caller, self.optimizer, self._config)

    def accumulate(self, objective: Objective, batch: Batch, last: bool) -> Sums:
        self.wrapped.set_gradient_accumulation_boundary(last)
        loss, sums = self.wrapped(objective, batch)
        self.wrapped.backward(self._scaler.scale(loss))
        return sums


class ShardedEngine(Engine):
    """ZeRO-1, 2 and 3: the optimizer updates flat fp32 partitions, of which each parameter owns slices."""

    def __init__(
        self, model: nn.Module, options: TrainingOptions, world: World, rule: UpdateRule, config: dict[str, Any]
    ) -> None:
        super().__init__(model, options, world, rule)
        # DeepSpeed makes its master weights from the rounded 16-bit ones.
        unrounded = {name: value.data for name, value in self.trainable.items() if options.precision != "fp32"}
        if config["zero_optimization"]["stage"] == 3:
            self._partition_from_main(config)
        self.wrapped = _initialize(Caller(model, world.device, options.precision), self.optimizer, config)
        self.zero_stage = int(self.wrapped.zero_optimization_stage())
        self._zero = self.wrapped.optimizer
        for partition in self._partitions():
            self._state_of(partition)
        if self.zero_stage < 3:
            # Left to itself, it links all groups after stepping the first, and loses the moments of the others.
            self._zero._lazy_init_hp_params_optimizer_state()
        else:
            self._borrowed = 0
            self.wrapped.module.register_forward_hook(self._forget_outdated_trace)
        if options.precision == "fp16":
            self._zero.loss_scaler.raise_error_at_min_scale = False  # the loop reports that, with the cause
        for name in list(unrounded):
            value = _on_device(unrounded.pop(name), world.device, torch.float32)
            world.copy_from_main(value)
            self.write(name, WEIGHT, value)

    def _partition_from_main(self, config: dict[str, Any]) -> None:
        """Deals out rank 0's parameters one at a time. DeepSpeed would first put the whole model on every device."""
        import deepspeed

        world, dtype = self.world, DTYPES[self.options.precision or "fp32"]
        for name, buffer in world.on_main(lambda: dict(self.model.named_buffers(remove_duplicate=False))).items():
            owner, _, attribute = name.rpartition(".")
            self.model.get_submodule(owner)._buffers[attribute] = buffer.to(world.device)
        first: Any = None
        for parameter in self.model.parameters():
            working = nn.Parameter(_on_device(parameter.data, world.device, dtype), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, working)  # in place, so that tied weights stay tied
            if first is None:
                deepspeed.zero.Init(nn.ParameterList([first := parameter]), config_dict_or_path=config, dtype=dtype)
            else:
                first.convert_to_zero_parameters([parameter])

    def _forget_outdated_trace(self, caller: nn.Module, *_: Any) -> None:
        """ZeRO-3 notices that a module reads another's weight, as chunked heads do, only once it finds it sharded.

        If it has recorded the order of its fetches by then, the next pass would crash on that record.
        """
        borrowed = sum(len(getattr(module, "_external_params", ())) for module in caller.modules())
        coordinator = self._zero.parameter_offload.get_param_coordinator()
        if borrowed != self._borrowed and coordinator.is_complete_trace():
            coordinator._invalidate_trace()
        self._borrowed = borrowed

    def _partitions(self) -> list[torch.Tensor]:
        if self.zero_stage == 3:
            return list(self._zero.fp32_partitioned_groups_flat)
        return [partition for group in self.optimizer.param_groups for partition in group["params"]]

    def accumulate(self, objective: Objective, batch: Batch, last: bool) -> Sums:
        self.wrapped.set_gradient_accumulation_boundary(last)
        loss, sums = self.wrapped(objective, batch)
        self.wrapped.backward(loss)
        return sums

    def step(self, learning_rate: float) -> float:
        self._set_learning_rate(learning_rate)
        self.wrapped.step()  # checks the norm of all partitions first, and skips on all ranks together
        return float(self.wrapped.get_global_grad_norm()) if self.wrapped.was_step_applied() else math.inf

    def read(self, name: str, kind: str) -> torch.Tensor:
        from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

        parameter = self.trainable[name]
        if kind == WEIGHT:
            return safe_get_full_fp32_param(parameter).detach()
        return safe_get_full_optimizer_state(parameter, kind)

    def _read_scaled_gradient(self, name: str) -> torch.Tensor:
        from deepspeed.utils import safe_get_full_grad

        return safe_get_full_grad(self.trainable[name]).float()

    def write(self, name: str, kind: str, value: torch.Tensor) -> None:
        parameter: Any = self.trainable[name]
        moment = None if kind == WEIGHT else kind
        if self.zero_stage == 3:
            # The setter for whole tensors fails on sizes that the rank count does not divide.
            size = parameter.ds_tensor.numel()
            own = value.flatten()[self.world.rank * size : (self.world.rank + 1) * size]
            self._zero.set_local_hp_param(nn.functional.pad(own, (0, size - len(own))), parameter, moment)
        else:
            parameter.set_full_hp_param(value, moment)
        if kind == WEIGHT:  # the setters leave the working copy alone
            with self._gathered(parameter, modifier_rank=0):
                parameter.data.copy_(value)

    def finish_writing(self, updates: int) -> None:
        for partition in self._partitions():
            self._state_of(partition)["step"].fill_(updates)

    def read_frozen(self, parameter: nn.Parameter) -> torch.Tensor:
        with self._gathered(parameter):
            return parameter.detach().clone()

    def _gathered(self, parameter: nn.Parameter, modifier_rank: int | None = None) -> AbstractContextManager[None]:
        from deepspeed.runtime.zero import GatheredParameters

        return GatheredParameters([parameter], modifier_rank=modifier_rank, enabled=self.zero_stage == 3)

    def can_lower_loss_scale(self) -> bool:
        if self.options.precision != "fp16" or not self._zero.dynamic_loss_scale:
            return False
        return self._zero.loss_scaler.cur_scale > self._zero.loss_scaler.min_scale

    def loss_scaler_state(self) -> dict[str, float]:
        if self.options.precision != "fp16":
            return {}
        scaler = self._zero.loss_scaler
        counters = {name: getattr(scaler, name) for name in _SCALER_COUNTERS if hasattr(scaler, name)}
        return {"scale": float(scaler.cur_scale), **counters}

    def restore_loss_scaler(self, state: dict[str, float]) -> None:
        if state and self.options.precision == "fp16" and self._zero.dynamic_loss_scale:
            self._zero.loss_scaler.cur_scale = state["scale"]
            for name in set(_SCALER_COUNTERS) & set(state):
                setattr(self._zero.loss_scaler, name, int(state[name]))
