"""What a script hands to the loop."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

Batch = dict[str, Any]
Sums = dict[str, torch.Tensor]
Weights = dict[str, torch.Tensor]


@dataclass
class Split:
    rows: Any
    """Indexed by position, giving a dict. Its "id", if any, names the example in messages."""
    lengths: np.ndarray
    """Each example's cost, in tokens or frames."""
    fingerprint: str
    """Changes when the content does."""

    @classmethod
    def of(cls, prepared: Any) -> "Split | None":
        """From any object with these three fields, or from None."""
        return None if prepared is None else cls(prepared.rows, prepared.lengths, prepared.fingerprint)


@dataclass
class Audio:
    samples: torch.Tensor
    sample_rate: int


@dataclass
class UpdateRule:
    """What a task changes about plain Adam."""

    learning_rate_factor: Callable[[str], float] | None = None
    """By parameter name."""
    optimizer: Callable[..., torch.optim.Optimizer] | None = None
    """Takes the model, then Adam's arguments. Checkpoints keep all of its state, which rules out DeepSpeed."""
    start_step: Callable[[Any, int], None] | None = None
    """Gets the optimizer and the step's number, before the forward pass."""
    prune: Callable[[int, Weights, Weights], Weights] | None = None
    """From the step's number, whole weights and their unclipped gradients: masks of what to keep after the update."""


@dataclass
class Reference:
    """Numbers for each example from the untrained model. They are computed once, and join its row as "reference"."""

    compute: Callable[[Any, Batch], torch.Tensor]
    """[examples, width] for a micro-batch."""
    width: int
    identity: Any
    """JSON that changes when that model's weights do."""
    build_model: Callable[[], torch.nn.Module] | None = None
    """Another model to ask. Each rank holds it whole, and drops it before the trained one is built."""


@dataclass
class Task:
    train: Split | None
    eval: Split | None
    data_report: dict[str, Any]

    collate: Callable[[list[dict[str, Any]], list[np.random.Generator]], Batch]
    """Joins rows, each with its own random generator. `batch["counts"]` holds a count for each sum of the loss."""
    build_model: Callable[[], torch.nn.Module]
    """Called once the options, the data and the run folder have passed their checks.

    Under ZeRO-3 only rank 0's values count, so the others may leave their parameters on the meta device.
    """
    compute_loss: Callable[[Any, Batch], Sums]
    """Named sums over one micro-batch. It must call the same modules for every batch."""
    export: Callable[[Weights, Path], None]
    """Writes the model into an empty folder, on rank 0, from whole weights on the CPU."""

    loss_weights: Mapping[str, float] = field(default_factory=lambda: {"loss": 1.0})
    """The sums that are optimised. The others are metrics."""
    throughput_unit: Literal["tokens", "samples"] = "tokens"
    description: str = ""
    """Markdown for the model card."""
    update_rule: UpdateRule = field(default_factory=UpdateRule)
    exports_frozen: bool = True
    """False spares gathering the frozen parameters."""
    export_settings: dict[str, Any] = field(default_factory=dict)
    """When these change, a finished run writes `final/` again."""

    before_step: Callable[[Any, Batch], Batch] | None = None
    """Completes each micro-batch without gradients, before counts are summed.

    `batch["step"]` is None in evaluation. It is also None in a rehearsal, which measures memory or compiles, and
    there `batch["is_rehearsal"]` asks a hook that samples to complete the micro-batch at its largest.
    """
    pools: bool = False
    """Whether to sum the numbers in `batch["pooled"]` over the step, or the evaluation set, after `before_step`."""
    passes_per_step: int = 1
    updates_per_pass: int = 1
    """Above 1, these make a step several optimizer updates on the same examples."""
    reference: Reference | None = None
    assess: Callable[[Any, Batch], tuple[Sums, list[Any]]] | None = None
    """Takes the place of `compute_loss` in evaluation, and also gives a record per example."""
    score: Callable[[Sequence[Any]], dict[str, float]] | None = None
    """Metrics from the records of the whole evaluation set, in its order."""
    preview: Callable[[Weights], Mapping[str, Audio | torch.Tensor]] | None = None
    """Audio, or pictures as [3, height, width], for TensorBoard at each evaluation. Runs on rank 0."""
    augment: Callable[[dict[str, Any], np.random.Generator], dict[str, Any]] | None = None
    """Varies a row before it is collated, in training only."""

    blocks: Callable[[Any], Iterable[torch.nn.Module]] | None = None
    """Finds the model's repeated blocks, which a run that compiles turns into shared graphs for inputs of any size."""
    flops: Callable[[Batch], float] | None = None
    """The arithmetic of a micro-batch's forward and backward pass, for `mfu`. It must not read tensors' values."""
    skeleton: Callable[[], torch.nn.Module] | None = None
    """The model as it will be trained, with parameters on the meta device. `--prepare_only` estimates memory by it."""
    stored_weight: Callable[[str], torch.Tensor] | None = None
    """Reads the starting value of a parameter that `build_model` left on the meta device, by its name in the model.

    Rank 0 is asked for one tensor at a time, and keeps none, so that no process holds a large model whole.
    """
    exports_lazily: bool = False
    """Gives `export` a mapping that reads each trainable tensor or buffer from the checkpoint when it is asked for."""
    frozen_models: Mapping[str, str] = field(default_factory=dict)
    """By option name, a fingerprint of the weights that a resumed run reads again. It refuses other weights."""
    show_example: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    """Turns a row into what a person can check, for `preview.jsonl`. A value is JSON, a PIL image or an `Audio`."""
