"""What `--prepare_only` says about the memory and the disk that a run will need."""

from dataclasses import dataclass

from torch import nn

from training.engines.optimization import moment_names
from training.launch.deepspeed_config import DeepSpeedConfig
from training.options import DTYPES, TrainingOptions

_FP32 = 4
_USUAL_GPUS_PER_HOST = 8
_OTHER_WORLD_SIZES = (8, 16, 64)


@dataclass(frozen=True)
class ModelSize:
    trainable: int
    """Parameters."""
    frozen_bytes: int

    @classmethod
    def of(cls, model: nn.Module) -> "ModelSize":
        trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        frozen_bytes = sum(parameter.nbytes for parameter in model.parameters() if not parameter.requires_grad)
        return cls(trainable, frozen_bytes)


@dataclass(frozen=True)
class Estimate:
    """The sizes are in bytes. Activations are not counted, since micro-batches can be made as small as one example."""

    per_gpu: float
    per_host: float
    """What is offloaded, without a snapshot."""
    snapshot_per_host: float
    checkpoint: float


def estimate(
    size: ModelSize, options: TrainingOptions, deepspeed: DeepSpeedConfig | None, world_size: int, gpus_per_host: int
) -> Estimate:
    stage = deepspeed.stage if deepspeed else 0
    working_bytes = DTYPES[options.precision or "fp32"].itemsize
    fp32_copies = 1 + len(moment_names(options))
    if options.ema_decay:
        fp32_copies += 1
    checkpoint = size.trainable * _FP32 * fp32_copies

    weights: float = size.trainable * working_bytes + size.frozen_bytes
    if stage == 0 and working_bytes == _FP32:
        weights = size.frozen_bytes  # the optimizer's weights are the working ones, and autocast makes no copy
    gradients: float = size.trainable * _FP32
    optimizer: float = checkpoint
    if stage >= 1:
        optimizer /= world_size
    if stage >= 2:
        gradients /= world_size
    if stage == 3:
        weights /= world_size

    offloaded = 0.0
    if stage >= 1 and _offloads(deepspeed, "offload_optimizer"):
        offloaded += optimizer + size.trainable * _FP32 / world_size
        optimizer = 0
        gradients = 0 if stage >= 2 else gradients
    if stage == 3 and _offloads(deepspeed, "offload_param"):
        offloaded += weights
        weights = 0
    snapshot = checkpoint / world_size
    return Estimate(weights + gradients + optimizer, offloaded * gpus_per_host, snapshot * gpus_per_host, checkpoint)


def _offloads(deepspeed: DeepSpeedConfig | None, what: str) -> bool:
    return deepspeed is not None and deepspeed.get(f"zero_optimization.{what}.device") == "cpu"


def describe(
    size: ModelSize, options: TrainingOptions, deepspeed: DeepSpeedConfig | None, world_size: int, gpus_per_host: int
) -> str:
    """A table for the layout given. Data is often prepared by one process, so it has larger process counts too."""
    engine = f"ZeRO-{deepspeed.stage}" if deepspeed else "without DeepSpeed"
    lines = [
        f"Estimated memory for {size.trainable:,} trainable parameters, in {options.precision}, {engine}:",
        f"{'processes':>11}{'per GPU':>12}{'per host':>12}{'host, with background saves':>30}",
    ]
    layouts = {world_size: gpus_per_host}
    layouts.update({count: _USUAL_GPUS_PER_HOST for count in _OTHER_WORLD_SIZES if count > world_size})
    for processes, per_host in layouts.items():
        needs = estimate(size, options, deepspeed, processes, per_host)
        gpu = in_words(needs.per_gpu)
        host = in_words(needs.per_host)
        with_snapshot = in_words(needs.per_host + needs.snapshot_per_host)
        lines.append(f"{processes:>11}{gpu:>12}{host:>12}{with_snapshot:>30}")
    lines.append("Activations come on top on a GPU, and about 3 GB a process on a host.")
    lines.append(f"A checkpoint takes {in_words(needs.checkpoint)}.")
    return "\n".join(lines)


def in_words(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
