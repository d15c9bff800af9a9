"""The processes of one run: how they connect, and the few ways in which they talk outside the model."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs

from training.launcher import launcher_limited_threads
from training.options import Precision, TrainingOptions
from trainyard.cores import usable_cores
from trainyard.errors import ExplainedError, UserError

T = TypeVar("T")
_RENDEZVOUS_TIMEOUT = timedelta(minutes=30)


def uses_gpu() -> bool:
    return torch.cuda.is_available() and os.environ.get("ACCELERATE_USE_CPU", "").lower() not in ("true", "1")


def supports(precision: Precision) -> bool:
    if precision == "bf16" and uses_gpu():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "fp16" and not uses_gpu():
        return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return True


class World:
    """Every method that exchanges something must be called by all ranks, in the same order."""

    def __init__(self, options: TrainingOptions, with_deepspeed: bool) -> None:
        self.rank = int(os.environ.get("RANK", "0"))
        self.size = int(os.environ.get("WORLD_SIZE", "1"))
        self.is_main = self.rank == 0
        self.device = _claim_device()
        os.environ["DS_ACCELERATOR"] = self.device.type  # read when DeepSpeed is imported, by us or by transformers
        self._store: dist.Store | None = None
        self._patient_calls = 0
        if self.size > 1 or with_deepspeed:
            self._connect(timedelta(seconds=options.ddp_timeout))
        if self.device.type == "cpu" and launcher_limited_threads():
            torch.set_num_threads(min(usable_cores(), 16))
        if options.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)

        # DeepSpeed, precision and accumulation are the engine's business: Accelerate must not apply them again.
        for variable in ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_GRADIENT_ACCUMULATION_STEPS"):
            os.environ.pop(variable, None)
        # Searching for unused parameters also keeps DDP from reordering its buckets after the first step,
        # which would make a resumed run on three or more ranks add gradients in another order.
        ddp = DistributedDataParallelKwargs(
            find_unused_parameters=True, broadcast_buffers=False, gradient_as_bucket_view=True
        )
        self.accelerator = Accelerator(cpu=self.device.type == "cpu", mixed_precision="no", kwargs_handlers=[ddp])
        if self.accelerator.num_processes != self.size:
            raise UserError(f"{self.size} processes were started, but Accelerate sees {self.accelerator.num_processes}")

    def _connect(self, timeout: timedelta) -> None:
        if self.size == 1:  # DeepSpeed wants a process group even then
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
            store: dist.Store = dist.HashStore()
        else:
            store, _, _ = next(dist.rendezvous("env://", timeout=_RENDEZVOUS_TIMEOUT))
        self._store = dist.PrefixStore(f"trainyard/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
        on_gpu = self.device.type == "cuda"
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=self._store,
            rank=self.rank,
            world_size=self.size,
            timeout=timeout,
            device_id=self.device if on_gpu else None,
        )

    def sum(self, values: Mapping[str, float]) -> dict[str, float]:
        names = sorted(values)
        return dict(zip(names, self._reduce([values[name] for name in names], dist.ReduceOp.SUM), strict=True))

    def max(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def _reduce(self, values: Sequence[float], operation: Any) -> list[float]:
        if self.size == 1 or not values:
            return [float(value) for value in values]
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, operation)
        return tensor.tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def copy_from_main(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            dist.broadcast(tensor, 0)

    def on_main(self, work: Callable[[], T]) -> T:
        """Does `work` on rank 0 and gives all ranks its result, or its explained error. It may take hours."""
        if self._store is None or self.size == 1:
            return work()
        self._patient_calls += 1
        done = f"done/{self._patient_calls}"
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = work()
            except ExplainedError as error:
                outcome[1] = error
            self._store.set(done, "")
        pause = 0.001
        while not self._store.check([done]):  # not a collective, so no timeout runs
            time.sleep(pause)
            pause = min(2 * pause, 0.25)
        dist.broadcast_object_list(outcome, 0)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def close(self) -> None:
        if dist.is_initialized():
            self.max([0])  # nobody hangs up on a rank that is still listening
            dist.destroy_process_group()


def _claim_device() -> torch.device:
    if not uses_gpu():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise UserError(
            f"more processes than the {torch.cuda.device_count()} GPU(s) of this node: lower --num_processes"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
