"""Turns an exception into the message that a user can act on."""

import errno
import re
import traceback

import torch

from training.launch.folder import Ending
from training.launch.watchdog import stall
from training.options import TrainingOptions
from trainyard.errors import ExplainedError, death_message

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory", re.IGNORECASE)
_FROM_A_COLLECTIVE = re.compile(r"gloo|nccl|c10d", re.IGNORECASE)
_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_PEER_GONE = re.compile(r"connection (closed|reset|was likely closed)|broken pipe|remote process exited", re.IGNORECASE)
_IN_THE_LOOP = ("training.loop", "training.evaluation")
_IN_A_FORWARD_PASS = "Caller.forward"
_UPDATES_OR_SAVES = ("torch.optim", "training.checkpoints.saving", "training.checkpoints.checkpoint")


def lost_a_peer(error: Exception) -> bool:
    return _is_from_a_collective(error) and bool(_PEER_GONE.search(str(error)))


def _is_from_a_collective(error: Exception) -> bool:
    return isinstance(error, torch.distributed.DistError) or bool(_FROM_A_COLLECTIVE.search(str(error)))


def explain(error: Exception, rank: int, options: TrainingOptions) -> Ending | None:
    """None for an error that only its traceback can explain."""
    text = str(error)
    first_line = text.partition("\n")[0]
    if isinstance(error, ExplainedError):
        return Ending("failed", text, error.exit_status)
    if (isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)) or "No space left on" in text:
        message = f"the disk is full ({first_line}). Free some space and run the same command to go on"
    elif isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(text):
        message = f"rank {rank} is out of memory{_memory_advice(error, options)} ({first_line})"
    elif text.startswith("DataLoader timed out"):
        message = (
            f"rank {rank} got no batch from its loader's workers in {options.ddp_timeout} seconds (--ddp_timeout). The "
            "console may show why. With --dataloader_num_workers 0, the rank builds its batches itself"
        )
    elif not _is_from_a_collective(error):
        return None
    elif _PEER_GONE.search(text):
        message = f"{death_message('another rank')} (rank {rank}: {first_line})"
    elif _TIMED_OUT.search(text):
        return stall(options.ddp_timeout)
    else:
        return None
    return Ending("failed", message, 1)


def _memory_advice(error: Exception, options: TrainingOptions) -> str:
    """Smaller batches help only if a batch was being computed. The traceback tells."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [frame.f_globals.get("__name__", "") for frame in frames]
    functions = [frame.f_code.co_qualname for frame in frames]
    has_a_batch = _IN_A_FORWARD_PASS in functions or any(module.startswith(_IN_THE_LOOP) for module in modules)
    updates_or_saves = any(module.startswith(_UPDATES_OR_SAVES) for module in modules)
    if has_a_batch and not updates_or_saves:
        lower_limit = "a lower --max_tokens_per_device (or auto)"
        if options.max_tokens_per_device == "auto":
            lower_limit = "a number for --max_tokens_per_device, below the one that auto has logged"
        return (
            f". Run the same command with {lower_limit}, with --gradient_checkpointing true, or with --deepspeed "
            "zero2, zero3 or zero3_offload: none of them changes the result. Nor does a higher "
            "--gradient_accumulation_steps under a global batch size."
        )
    if any(module.startswith("data_prep") for module in modules):
        return " while it prepares the data. Lower --preprocessing_num_workers, or ask for more memory."
    if isinstance(error, torch.OutOfMemoryError) or "CUDA" in str(error):
        return (
            ": the model and its optimizer do not fit on the GPU, whatever the batch. Spread them with --deepspeed "
            "zero3 and more GPUs, or move them to the host with zero3_offload."
        )
    return (
        ": the model and its optimizer do not fit in host memory, whatever the batch. Ask for more (under SLURM, with "
        "--mem), or spread them with --deepspeed zero3 over more nodes."
    )
