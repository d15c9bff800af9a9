"""AdaLoRA's part of a step: after the optimizer has stepped, the least important ranks are set to zero."""

from typing import Any

from modeling.llm.adalora import Pruner
from training.trainer import Trainer


class AdaLoraStep:
    def attach(self, model: Any) -> None:
        self._pruner = Pruner(model)

    def apply_gradients(self, trainer: Trainer) -> None:
        # A weight's importance is its value times its gradient, both from before the update.
        weights = {name: trainer.weight(name) for name in trainer.parameter_names}
        gradients = {name: trainer.gradient(name) for name in trainer.parameter_names}
        trainer.apply_gradients()
        masks = self._pruner(trainer.step, weights, gradients)
        for name, is_kept in masks.items():
            trainer.set_weight(name, trainer.weight(name) * is_kept)
