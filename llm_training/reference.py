"""The reference model of DPO and KTO. It is asked about each example once, before training, and then let go of."""

from collections.abc import Callable
from typing import Any

from torch import nn

from llm_training.loading import load_frozen, open_reference
from llm_training.model import TunedModel
from modeling.llm.forward import Forward
from training.run import Run


class ReferenceModel:
    """It is `--ref_model`, or else the trained model as it starts. The attributes are for `Setup.add_column`."""

    def __init__(self, run: Run[Any], tuned: TunedModel) -> None:
        self._run = run
        self._tuned = tuned
        self._other = open_reference(run, tuned.source)
        self._other_forward: Forward | None = None
        self.build_model: Callable[[], nn.Module] | None = self._build_other if self._other else None

    @property
    def identity(self) -> Any:
        source = self._other or self._tuned.source
        return self._run.prepare(lambda: source.signature)

    @property
    def forward(self) -> Forward:
        return self._other_forward or self._tuned.forward

    def _build_other(self) -> nn.Module:
        assert self._other is not None
        model, self._other_forward = load_frozen(self._run, self._other, sharded=False)
        return model
