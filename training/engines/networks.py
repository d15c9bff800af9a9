"""A model whose parts have an optimizer each, such as the generator and the discriminator of a GAN."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NoReturn

import torch
from torch import nn

from training.engines.engine import Caller, Engine, Objective
from training.engines.shards import Shard
from training.engines.stored_tensors import OPTIMIZER
from training.task import Batch, Sums
from trainyard.errors import UserError


class NetworkEngines(Engine):
    """Stands for one engine for each network. Parameters keep the names that they have in the whole model."""

    def __init__(self, model: nn.Module, names: Sequence[str], build_engine: Callable[[nn.Module], Engine]) -> None:
        _check_networks(model, names)
        # The dict of one entry puts the network's name in front of the names of its parameters.
        self._engines = {name: build_engine(nn.ModuleDict({name: model.get_submodule(name)})) for name in names}
        first = self._engines[names[0]]
        self._describe(model.to(first.world.device), first.options, first.world)
        self.zero_stage = first.zero_stage
        self.wrapped = Caller(model, first.world.device, first.options.precision)

    def of_network(self, network: str | None) -> Engine:
        if network not in self._engines:
            raise UserError(f"an update must name one of the networks {', '.join(self._engines)}, not {network}")
        return self._engines[network]

    @contextmanager
    def training_only(self, network: str | None) -> Iterator[None]:
        """Gradients still flow through the other networks, but none is computed for their weights."""
        others = [engine for name, engine in self._engines.items() if name != network]
        resting = [parameter for engine in others for parameter in engine.trainable.values() if parameter.requires_grad]
        for parameter in resting:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in resting:
                parameter.requires_grad_(True)

    def by_optimizer(self) -> dict[str, Engine]:
        return {f"{OPTIMIZER}.{name}": engine for name, engine in self._engines.items()}

    def set_update_counts(self, updates: int, network_updates: Mapping[str, int]) -> None:
        for name, engine in self._engines.items():
            engine.finish_writing(network_updates.get(name, 0))

    def read(self, name: str, kind: str) -> torch.Tensor:
        return self._owner_of(name).read(name, kind)

    def write(self, name: str, kind: str, value: torch.Tensor) -> None:
        self._owner_of(name).write(name, kind, value)

    def read_gradient(self, name: str) -> torch.Tensor:
        return self._owner_of(name).read_gradient(name)

    def weight_shards(self) -> list[Shard]:
        return [shard for engine in self._engines.values() for shard in engine.weight_shards()]

    def check_partitions(self) -> None:
        for engine in self._engines.values():
            engine.check_partitions()

    def loss_scaler_state(self) -> dict[str, float]:
        """Each network has its own scaler, under `network/key`. The lowest scale is the one that is logged."""
        states = {name: engine.loss_scaler_state() for name, engine in self._engines.items()}
        joined = {f"{name}/{key}": value for name, state in states.items() for key, value in state.items()}
        if joined:
            joined["scale"] = min(state["scale"] for state in states.values())
        return joined

    def restore_loss_scaler(self, state: dict[str, float]) -> None:
        for name, engine in self._engines.items():
            prefix = f"{name}/"
            of_network = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
            engine.restore_loss_scaler(of_network)

    def accumulate(self, objective: Objective, batch: Batch, last: bool) -> Sums:
        _needs_a_network()

    def step(self, learning_rate: float) -> float:
        _needs_a_network()

    def finish_writing(self, updates: int) -> None:
        _needs_a_network()

    def _read_scaled_gradient(self, name: str) -> torch.Tensor:
        _needs_a_network()

    def _owner_of(self, parameter_name: str) -> Engine:
        return self._engines[parameter_name.partition(".")[0]]


def _needs_a_network() -> NoReturn:
    raise TypeError("each network has its own optimizer: call this on `of_network(name)`")


def _check_networks(model: nn.Module, names: Sequence[str]) -> None:
    children = dict(model.named_children())
    for name in names:
        if name not in children:
            raise UserError(f'Task.networks names "{name}", but the model\'s children are: {", ".join(children)}')
    owners: dict[nn.Parameter, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        network = name.partition(".")[0]
        if not parameter.requires_grad:
            continue
        if network not in names:
            raise UserError(f"{name} trains, but is in none of Task.networks. Freeze it, or move it into one")
        if owners.setdefault(parameter, network) != network:
            raise UserError(f"{name} is also part of the network {owners[parameter]}, so two optimizers would step it")
